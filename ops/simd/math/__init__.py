"""Mathematical functions on vectors."""
