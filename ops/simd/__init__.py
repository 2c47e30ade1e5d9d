"""The vector vocabulary of the kernels, with a module per instruction set."""
