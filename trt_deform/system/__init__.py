"""What this machine has: the CUDA driver, compilers, TensorRT and the board."""
