"""A float 1x1 convolution that skips the zeros in its input."""
