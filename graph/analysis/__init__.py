"""Facts about a graph: shapes, constants, and what its values are used for."""
