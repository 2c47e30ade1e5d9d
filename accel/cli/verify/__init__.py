"""Running nodes one by one, for `verify`."""
