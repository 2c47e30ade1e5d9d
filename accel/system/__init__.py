"""The process and the machine that we run in."""
