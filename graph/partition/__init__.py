"""Which nodes the delegate takes."""
