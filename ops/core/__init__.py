"""The records that everything else is built from: sizes, element types, tensors and nodes."""
