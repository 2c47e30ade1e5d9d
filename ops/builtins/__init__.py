"""A module for each family of TensorFlow Lite operators."""
