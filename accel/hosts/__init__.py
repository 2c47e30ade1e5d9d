"""Giving the delegate to interpreters that other people's code creates."""
