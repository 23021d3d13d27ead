"""This package drives NVIDIA GPUs through the CUDA driver API, and compiles their kernels with NVRTC.

Importing `compiler` alone needs neither a GPU nor a driver.
"""

from anygemm.runtimes.cuda.runtime import discover, index_owning

__all__ = ["discover", "index_owning"]
