"""The rules that decide whether anygemm takes a call or leaves it to its library.

They look only at the operands and the hardware, and never at a timing, so that a program gives the same bits at every
run. A call is taken if the library has no tuned kernel for it, and if it is long enough to repay our overhead: some
microseconds for a small product, and making a plan for any other.

*Work* is counted in multiply-adds. The thresholds here are empirical, and `benchmarks/takeover.py` times calls on each
side of them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.core.views import Shape
from anygemm.generators.cpu.loops import small
from anygemm.ops.einsum.subscripts import Equation
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.takeover import blas
from anygemm.takeover.tally import Ruling

TOO_SMALL = Ruling(False, "too small to gain")
TUNED = Ruling(False, "its own kernel is as fast")
UNUSUAL = Ruling(False, "unusual arguments")
MIXED_TYPES = Ruling(False, "its intermediates have types of their own")
EXTREME_VALUES = Ruling(False, "another order might overflow or underflow")
OTHER_METRIC = Ruling(False, "a metric that anygemm lacks")
USES_A_TREE = Ruling(False, "it searches a tree")
NEEDS_GRADIENT = Ruling(False, "a gradient may be needed")
REPEATED = Ruling(True, "not finite, so NumPy repeats it for its warnings")
REFUSED_TYPE = Ruling(True, "PyTorch refuses the type")
THIN_FLOAT = Ruling(True, "OpenBLAS copies the large operand")
_SLOW_TYPE = Ruling(True, "the library is slow at the type")
_PAIR_BY_PAIR = Ruling(True, "the library sums each pair alone")
_TINY_MATRICES = Ruling(True, "many tiny matrices")
_FUSED_ATTENTION = Ruling(True, "a quicker fused kernel")

_BLAS_TYPES = (dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEXES)
_HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)
_WORK_FOR_A_PLAN = 1 << 19  # the least work for which replacing a library's plain loop repays making a plan
_WORK_FOR_A_CONTRACTION = 1 << 22  # the same for an einsum, or for a `dot` of arrays with more than two axes


class Extent(NamedTuple):
    """The sizes of a batch of products. `matrices` is the number of products in the batch."""

    matrices: int
    m: int
    n: int
    k: int

    @property
    def work(self) -> int:
        return math.prod(self)

    def repays(self, least_work: int) -> bool:
        """Whether the product has at least `least_work`, and also enough to repay a plan if it needs one."""
        return self.work >= (least_work if small.is_small(*self) else max(least_work, _WORK_FOR_A_PLAN))

    def has_tiny_matrices(self, least_count: int) -> bool:
        """Whether the batch has at least `least_count` products, with no side over 16, and K is more than 1."""
        return self.matrices >= least_count and max(self.m, self.n, self.k) <= 16 and self.k > 1


def _if(is_large: bool, ruling: Ruling) -> Ruling:
    return ruling if is_large else TOO_SMALL


def numpy_matmul(extent: Extent, dtype: DType, has_one_b: bool) -> Ruling:
    """Rules on `numpy.matmul`. `has_one_b` says that every product in the batch has the same B."""
    if dtype == dtypes.BOOL:  # NumPy ends a sum at its first true term, which wins if M or N is small
        return _if(min(extent.m, extent.n) >= 16 and extent.repays(1 << 18), _SLOW_TYPE)
    if dtype not in _BLAS_TYPES:
        return _if(extent.repays(1 << 14) or extent.has_tiny_matrices(512), _SLOW_TYPE)
    if extent.has_tiny_matrices(512):
        return _TINY_MATRICES
    # NumPy multiplies each matrix of a batch separately, whereas anygemm can stack those of A and read B once.
    if has_one_b and extent.matrices >= 16 and extent.m <= 8 and extent.n >= 16:
        return _if(extent.work >= 1 << 23, Ruling(True, "a batch that folds into one product"))
    cpu: Any = runtime_for("cpu").device
    if (
        is_thin_float(extent, dtype, cpu.cores) and blas.openblas() and not cpu.isa.has("neon")
    ):  # only OpenBLAS on x86 is timed
        return THIN_FLOAT
    return _if(extent.work >= 1 << 14, TUNED)


def is_thin_float(extent: Extent, dtype: DType, cores: int) -> bool:
    """Whether a float product reads one large operand, and does so little with it that a packed copy is a waste.

    The operand must be too large for the cores' own caches. The limits come from `benchmarks/float_timings.jsonl`.
    """
    short, long = sorted((extent.m, extent.n))
    is_thin = 2 <= short <= 64 and extent.k >= 2 * max(short, 32)
    is_large = long * extent.k * dtype.itemsize >= max(cores, 4) << 21
    return dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and is_thin and is_large


def numpy_dot(extent: Extent, dtype: DType, dimensions: int) -> Ruling:
    """Rules on `numpy.dot` and `numpy.inner`. `dimensions` is the most axes that either operand has."""
    if dimensions <= 2 or dtype == dtypes.BOOL:
        return numpy_matmul(extent, dtype, False)
    if dtype in _BLAS_TYPES and min(extent.m, extent.n) < 4 and extent.k > 32:
        return TUNED  # such a thin product is limited by memory bandwidth, whoever runs it
    return _if(extent.work >= _WORK_FOR_A_CONTRACTION, Ruling(True, "NumPy sums each element alone"))


def numpy_einsum(equation: Equation, shapes: Sequence[Shape], dtype: DType, optimises: bool) -> Ruling:
    """Rules on `numpy.einsum`. Unless it `optimises`, NumPy runs one plain loop over all the indices."""
    arrays, work = (*shapes, equation.shape), math.prod(equation.sizes.values())
    if len(shapes) < 2 or work < 2 * math.prod(equation.shape):  # there is one operand, or nothing is summed
        return Ruling(False, "not a product")
    if optimises:
        copies_much = any(len(shape) >= 4 and math.prod(shape) >= 1 << 20 for shape in arrays)
        return Ruling(True, "NumPy permutes large arrays") if copies_much else TUNED
    # Starting a sum costs NumPy several multiply-adds, so the work of sums of at most 8 terms counts fourfold below.
    has_short_loops = work <= 8 * math.prod(equation.shape)
    if len(shapes) > 2 and dtype != dtypes.FLOAT16 and work < 4 * max(map(math.prod, arrays)):
        return TUNED  # NumPy's single pass beats our pairwise products, which write and read an intermediate
    return _if(work * (4 if has_short_loops else 1) >= _WORK_FOR_A_CONTRACTION, Ruling(True, "a plain loop in NumPy"))


def torch_cpu(extent: Extent, dtype: DType) -> Ruling:
    """Rules on a product of PyTorch's on the CPU, in a type that PyTorch accepts."""
    if extent.has_tiny_matrices(1024) and (dtype not in _BLAS_TYPES or extent.m * extent.n * extent.k <= 512):
        return _TINY_MATRICES
    if not extent.repays(1 << 15):
        return TOO_SMALL
    if dtypes.is_exact(dtype):
        return _if(extent.repays(1 << (15 if dtype.itemsize == 8 else 18)), _SLOW_TYPE)
    cpu: Any = runtime_for("cpu").device
    if dtype in _HALVES:
        # On Arm, PyTorch has the bfloat16 matrix instructions, which anygemm does not use.
        return TUNED if cpu.isa.has("amx-bf16") or (cpu.isa.has("neon") and dtype == dtypes.BFLOAT16) else _SLOW_TYPE
    is_thin, is_large = extent.m <= 4 and extent.n * extent.k >= 1 << 18, extent.work >= extent.matrices << 22
    if "AMD" in cpu.name and (is_thin or (is_large and (dtype == dtypes.FLOAT32 or cpu.isa.vector_bytes == 64))):
        return Ruling(True, "MKL is not tuned for this CPU")
    return TUNED


def torch_cuda(extent: Extent, dtype: DType, is_aligned: bool, is_gram: bool, is_tf32: bool, capability: int) -> Ruling:
    """Rules on a product of PyTorch's on CUDA, in a type that PyTorch accepts.

    `is_aligned` says that the rows or columns of all three matrices are a multiple of 16 bytes apart, and `is_gram`
    that B is the transpose of A. `capability` is the GPU's compute capability, such as 90 for Hopper.
    """
    if extent.has_tiny_matrices(1 << 15) and extent.m * extent.n * extent.k <= 512:
        return _TINY_MATRICES
    if capability != 90 or not (dtype in _HALVES or is_tf32):  # only Hopper's tensor cores have been timed
        return TUNED
    if not is_aligned and extent.work:
        # The quotient is the number of elements in the largest of A, B and the result.
        is_large = extent.work >= 1 << 32 or extent.work // min(extent.m, extent.n, extent.k) >= 1 << 24
        return _if(is_large and min(extent[1:]) >= 32, Ruling(True, "cuBLAS is slow on unaligned rows"))
    if is_gram and extent.m >= 4096 and extent.k >= 1024:
        return Ruling(True, "the result is symmetric")
    return TUNED


def torch_attention(extent: Extent, dtype: DType, is_stacked: bool = False) -> Ruling:
    """Rules on attention, whose extent is that of the product of the queries and the keys.

    `is_stacked` says that the compiler has made one head of all the queries that share a head of keys.
    """
    cpu: Any = runtime_for("cpu").device
    if dtype not in (dtypes.FLOAT32, dtypes.BFLOAT16) or cpu.isa.has("neon"):  # Arm has not been timed
        return TUNED
    is_amd = "AMD" in cpu.name
    if dtype == dtypes.FLOAT32 and not is_amd:
        return TUNED
    if is_stacked and is_amd:  # no other maker's CPUs have been timed
        return _FUSED_ATTENTION
    # Each task packs its head's keys, which only many queries repay. On Intel the margin is smaller.
    has_many_queries = extent.m >= 16 and (is_amd or extent.matrices * extent.m >= 256 * cpu.cores)
    return _if(has_many_queries and extent.work >= cpu.cores << 21, _FUSED_ATTENTION)


def torch_distances(extent: Extent, uses_product: bool) -> Ruling:
    """Rules on one matrix of `torch.cdist`. `uses_product` says that PyTorch would expand the Euclidean distance."""
    if uses_product and extent.k > 64:
        return TUNED
    return _if(extent.m * extent.n * (extent.k + 8) >= 1 << 22, _PAIR_BY_PAIR)


def scipy_distances(extent: Extent) -> Ruling:
    # With few rows on one side, checking the other side's values takes as long as SciPy's whole loop.
    return _if(min(extent.m, extent.n) >= 8 and extent.m * extent.n * (extent.k + 4) >= 1 << 20, _PAIR_BY_PAIR)


def sklearn_distances(extent: Extent, metric: str) -> Ruling:
    if metric not in ("euclidean", "cosine"):
        return _if(min(extent.m, extent.n) >= 8 and extent.work >= 1 << 22, _PAIR_BY_PAIR)
    is_large = min(extent.m, extent.n) >= 64 and extent.m * extent.n >= 1 << 19
    return _if(is_large, Ruling(True, "several passes over the result"))


def sklearn_neighbours(extent: Extent, count: int) -> Ruling:
    """Rules on a search of `count` neighbours, among the N rows."""
    is_large = extent.m >= 8 and extent.n >= 64 and extent.m * extent.n * (extent.k + 16) >= 1 << 26
    return _if(is_large, Ruling(True, "a quicker exact search")) if count <= max(extent.n // 50, 1) else TUNED
