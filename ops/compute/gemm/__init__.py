"""The packed GEMM behind convolutions, fully connected layers and matmuls."""
