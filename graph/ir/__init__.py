"""The graph that passes work on."""
