"""Several float operators fused into one kernel."""
