"""A stand-in for CuPy and two GPUs, so that the real kernels and launch code run on the CPU. It never ships."""
