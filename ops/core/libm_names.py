"""The functions of the C library that tables are filled from."""

from __future__ import annotations

# The C functions that planning calls, to fill tables as the runtime does.
TABLE_FUNCTIONS = "expf", "expm1f", "logf", "tanhf", "erfcf"
