"""The passes over nodes."""
