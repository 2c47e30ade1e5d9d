"""The cache of kernels, plans and weights on disk. `subgraphs.py` is its face to the delegate."""
