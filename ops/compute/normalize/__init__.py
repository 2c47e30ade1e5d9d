"""Softmax, and other functions of whole rows."""
