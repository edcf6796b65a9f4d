"""A GPU that computes nothing, under the real CUDA build of torch.

`driver.c` stands in for libcuda, libcudart and cuBLAS. The caching allocator, streams, events,
autograd's device thread, and Triton's compiler and launcher are real. Kernels are counted and
dropped, and memory is never touched, so a model can have its full size. `emulation.py` adds values.
Neither can show races, the speed of a kernel, cuDNN or NCCL.
"""
