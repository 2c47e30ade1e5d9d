"""Lookup tables from bytes to bytes."""
