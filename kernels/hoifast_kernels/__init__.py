"""One module an operation: its GPU kernel (`fused`) beside its PyTorch `reference`."""
