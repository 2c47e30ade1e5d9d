"""From nodes to a plan: selection, inference, rewrites, scheduling and assembly."""
