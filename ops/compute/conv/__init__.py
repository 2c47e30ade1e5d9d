"""The algorithms of a convolution."""
