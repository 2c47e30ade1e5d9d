"""The delegate: its options, its callbacks and its partitions."""
