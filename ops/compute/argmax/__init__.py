"""The position of the greatest or least element."""
