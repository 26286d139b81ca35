"""One module an operation: its GPU kernel (`fused`) beside its PyTorch `reference`.

Images and feature maps are NHWC. Kernels run on the current device, which the caller selects.
`operations` gathers each kind into a set.
"""
