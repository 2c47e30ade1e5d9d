"""The greatest elements of each row."""
