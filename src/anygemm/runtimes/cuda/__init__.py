"""NVIDIA GPUs, through the driver and NVRTC. Importing `compiler` alone needs neither a GPU nor a driver."""

from anygemm.runtimes.cuda.runtime import discover, index_owning

__all__ = ["discover", "index_owning"]
