"""Timing, for `bench` and `profile`."""
