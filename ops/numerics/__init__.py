"""The reference kernels' arithmetic, as far as it happens before the model runs."""
