"""NVIDIA GPUs, through the driver and NVRTC. Importing `compiler` alone needs neither a GPU nor a driver."""

from anygemm.runtimes.cuda.runtime import discover, runtime_owning

__all__ = ["discover", "runtime_owning"]
