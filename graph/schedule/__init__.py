"""The passes over steps: fusion, tiling, and sharing among threads."""
