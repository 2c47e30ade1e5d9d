"""Winograd's F(2, 3) in bytes, on `sdot`."""
