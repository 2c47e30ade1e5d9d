"""Copies: contiguous, strided and padded."""
