"""Our own executor, which runs a plan: the linker, the native code and the thread pool.

Despite this folder's name, "the runtime" in comments and docs always means TensorFlow Lite or
LiteRT, and never this code.
"""
