"""One module an operation: its GPU kernel (`fused`) beside its PyTorch `reference`.

Images and feature maps are NHWC. `operations` gathers each kind into a set.
"""
