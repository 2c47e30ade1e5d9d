"""Each kernel's settings and arguments, in a record that its step and the kernel share."""
