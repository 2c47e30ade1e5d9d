"""What GEMMs and convolutions share: weights, biases and the epilogue."""
