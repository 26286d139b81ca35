"""What runs the networks: PyTorch with or without fused kernels, or a compiled graph."""
