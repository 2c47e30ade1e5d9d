"""Pictures, sounds and labels, as a model's inputs and results."""
