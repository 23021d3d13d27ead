"""Translates one small subset of C into CUDA C++, OpenCL C or WGSL, so that a GPU kernel is written only once.

A *dialect* is one of those three languages. `dialect.py` defines the subset and its translation, and `epilogue.py`
prints a problem's epilogue in it. Each dialect has a *prelude*: source that is put ahead of every kernel to supply the
types and functions that the subset assumes.
"""

from anygemm.generators.dialects.dialect import CUDA, DIALECTS, OPENCL, WGSL, Dialect, type_name
from anygemm.generators.dialects.epilogue import epilogue_function

__all__ = ["CUDA", "DIALECTS", "OPENCL", "WGSL", "Dialect", "epilogue_function", "type_name"]
