"""A simulated `cuda:0`, whose memory is the host's: `python -m tests.simulated_cuda [pytest's arguments]`.

Its tensors say that they are on the GPU, so the code takes its real CUDA branches. Like CUDA, it refuses
mixed devices, and a wait for the device inside a capture or under `set_sync_debug_mode("error")`. A CUDA
graph replays its operations on the same memory. Unlike CUDA, it notices a tensor that one stream uses while
another may still be writing it. `memory.card` gives it a size.

Triton kernels compute with their references, and a timing is a count of launches. So it says nothing of real
kernels, fragmentation, cuDNN, TensorRT or speed. It patches private parts of torch, for the whole process.
"""
