"""The cache of kernels, plans and weights on disk. `subgraphs.py` is its face to the delegate."""

# What the cache holds follows from the source in these folders, so every key covers them.
DIGESTED_FOLDERS = ("cache", "delegate", "graph", "jit", "ops", "runtime", "tflite")
