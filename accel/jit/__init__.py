"""Loading kernels, and the cache that keeps them."""
