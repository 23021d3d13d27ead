"""One small subset of C, printed as CUDA C++, OpenCL C or WGSL, and the epilogue printed in it."""

from anygemm.generators.dialects.dialect import CUDA, DIALECTS, OPENCL, WGSL, Dialect, type_name
from anygemm.generators.dialects.epilogue import epilogue_function

__all__ = ["CUDA", "DIALECTS", "OPENCL", "WGSL", "Dialect", "epilogue_function", "type_name"]
