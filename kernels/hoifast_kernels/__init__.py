"""One module an operation: its GPU kernel (`fused`) beside its PyTorch `reference`.

Images and feature maps are NHWC. Kernels run on the current device, which the caller selects.
`operations` gathers each kind into a set.

Where the best kernel depends on the GPU and the shapes, the module also has `candidates`. Given the
operation's arguments, it names functions that could replace `fused` for them. They leave their arguments
as they are. `hoifast_engines.tuning` checks and times them.
"""
