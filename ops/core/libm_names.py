"""The functions of the C library that `numerics.libm` fills tables from.

They are listed apart so that a warm start can name them without importing that module.
"""

TABLE_FUNCTIONS = "expf", "expm1f", "logf", "tanhf", "erfcf"
