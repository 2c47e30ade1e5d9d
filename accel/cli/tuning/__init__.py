"""`compile --tune`: `search.py` decides what to try and to keep, and `trials.py` times it."""
