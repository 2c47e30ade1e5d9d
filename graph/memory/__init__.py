"""Where each tensor goes in memory: inside another tensor, or in the arena.

A tensor that is placed inside another is an alias, and the outermost one is its owner (see
`Aliases` in `ir/schedule.py`).
"""
