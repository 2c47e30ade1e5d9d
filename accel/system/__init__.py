"""The process and the machine that the delegate runs in: the CPU, signals and logging."""
