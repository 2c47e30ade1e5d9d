"""Winograd's F(4x4, 3x3) and F(2x2, 3x3)."""
