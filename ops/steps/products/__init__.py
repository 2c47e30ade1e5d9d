"""The matrix product, and the layouts of its operands."""
