"""The runtime's side: its structs, reading its graph, claiming nodes, and its callbacks."""
