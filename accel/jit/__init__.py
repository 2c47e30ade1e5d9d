"""Compiling kernels, in helper processes where possible, and loading their machine code."""
