"""What runs a plan: the linker, the native executor and the thread pool."""
