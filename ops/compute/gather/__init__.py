"""Gathers and scatters by indices."""
