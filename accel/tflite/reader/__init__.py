"""Read a subgraph out of the runtime's structs."""
