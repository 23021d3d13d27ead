"""A `View` describes a caller's array without its data. `Geometry` applies `numpy.matmul`'s rules of shape to views."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from anygemm.core.encoding import Coded, Encoding
from anygemm.core.matrix import MAX_ALIGNMENT, Matrix, byte_span
from anygemm.epilogue.typed_formula import Element
from anygemm.support.dtypes import DType

Shape = tuple[int, ...]
FACTORS = ("alpha", "beta", "scale_a", "scale_b")  # these operands have their own rules of shape


@dataclass(frozen=True)
class View:
    """The type and layout of an array with any number of axes. Normalisation turns it into a `Matrix`."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]  # in bytes
    alignment: int = MAX_ALIGNMENT  # a number of bytes that divides the first element's address
    writable: bool = True
    # `conjugate` and `negate` are PyTorch's lazy flags: the values are the stored ones, conjugated or negated.
    conjugate: bool = False
    negate: bool = False
    encoding: Encoding | None = None

    @classmethod
    def dense(cls, dtype: DType, shape: Shape) -> "View":
        """Returns the view of a contiguous, row-major array."""
        strides = [dtype.itemsize] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = strides[axis + 1] * shape[axis + 1]
        return cls(dtype, shape, tuple(strides))

    @classmethod
    def of(cls, matrix: Matrix) -> "View":
        return cls(matrix.dtype, matrix.shape, matrix.strides)

    @property
    def coded(self) -> Coded | None:
        return self.encoding if isinstance(self.encoding, Coded) else None

    @property
    def element(self) -> Element:
        return Element(self.dtype, self.conjugate, self.negate, self.dtype.num)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that the array touches, as a half-open range of offsets from its first element."""
        return byte_span(self.shape, self.strides, self.dtype.itemsize)

    @property
    def may_overlap_itself(self) -> bool:
        """Whether two elements may share memory.

        The test errs towards True, but gives False for every slice or transpose of a contiguous array.
        """
        extent = self.dtype.itemsize
        for stride, size in sorted((abs(stride), size) for stride, size in zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < extent:
                return 0 not in self.shape
            extent += stride * (size - 1)
        return False

    def with_axis(self, from_end: int) -> "View":
        """Returns the view with a new axis of length 1, which comes before the last `from_end` axes."""
        at = len(self.shape) - from_end
        return replace(
            self, shape=(*self.shape[:at], 1, *self.shape[at:]), strides=(*self.strides[:at], 0, *self.strides[at:])
        )

    def broadcast(self, shape: Shape, name: str) -> "View":
        """Returns the view broadcast to `shape`, or raises a ValueError that calls the array `name`.

        Every axis that is stretched, or has length 1, gets stride 0.
        """
        added = len(shape) - len(self.shape)
        if added < 0 or any(own not in (1, size) for own, size in zip(self.shape, shape[added:], strict=True)):
            raise ValueError(f"{name} has shape {self.shape}, which does not broadcast to the result's {shape}")
        if shape == self.shape and 1 not in shape:
            return self
        strides = (stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * added + tuple(strides))


@dataclass(frozen=True)
class Geometry:
    """The sizes of a product. A vector counts as one row of A or one column of B, and the result lacks that axis."""

    batch: Shape
    m: int
    n: int
    k: int
    a_is_vector: bool = False
    b_is_vector: bool = False

    @classmethod
    def of(cls, a: Shape, b: Shape, out: Shape | None = None) -> "Geometry":
        """Finds the sizes from the shapes of A, B and any `out`. Raises ValueError if the shapes do not agree."""
        for name, shape in (("a", a), ("b", b)):
            if not shape:
                raise ValueError(f"{name} is a scalar, and a matrix product needs at least one dimension; use *")
        m, k = (1, *a)[-2:]
        depth, n = b[-2:] if len(b) > 1 else (*b, 1)
        if k != depth:
            raise ValueError(f"mismatch in the summed dimension: a has shape {a} and b {b} (size {k} is not {depth})")
        pairs = list(itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))
        if any(first != second and 1 not in (first, second) for first, second in pairs):
            raise ValueError(f"the batch axes of a {a} and b {b} could not be broadcast together")
        batch = tuple(second if first == 1 else first for first, second in reversed(pairs))
        geometry = cls(batch, m, n, k, len(a) == 1, len(b) == 1)
        return geometry if out is None else geometry._filling(out)

    def _filling(self, out: Shape) -> "Geometry":
        """Returns the geometry with the batch shape of `out`, to which, as in NumPy, A and B may be broadcast."""
        filled = replace(self, batch=out[: len(out) - len(self.shape) + len(self.batch)])
        stretches = all(own in (1, size) for own, size in zip(self.batch[::-1], filled.batch[::-1], strict=False))
        if len(out) < len(self.shape) or filled.shape != out or not stretches:
            raise ValueError(f"out has the non-broadcastable shape {out}, but the result's is {self.shape}")
        return filled

    @property
    def shape(self) -> Shape:
        """The shape of the result."""
        return self.batch + (self.m,) * (not self.a_is_vector) + (self.n,) * (not self.b_is_vector)

    def lhs(self, a: View) -> View:
        """Returns A as a batch of M x K matrices."""
        return a.broadcast((*self.batch, self.m, self.k), "a")

    def rhs(self, b: View) -> View:
        """Returns B as a batch of K x N matrices."""
        return (b.with_axis(0) if self.b_is_vector else b).broadcast((*self.batch, self.k, self.n), "b")

    def like_result(self, view: View, name: str) -> View:
        """Returns `out`, or an operand of the epilogue, as a batch of M x N matrices."""
        if name in FACTORS:
            return self._factor(view, name)
        view = view.broadcast(self.shape, name)
        view = view.with_axis(0) if self.b_is_vector else view
        return view.with_axis(1) if self.a_is_vector else view

    def _factor(self, view: View, name: str) -> View:
        """Broadcasts one of FACTORS. Any may be a scalar; scale_a may vary by row, and scale_b by column."""
        if all(size == 1 for size in view.shape):
            view = replace(view, shape=(), strides=())
        elif name == "scale_a" and view.shape[-2:] not in ((self.m, 1), (1, 1)):
            raise ValueError(f"scale_a must be a scalar or have shape (..., {self.m}, 1), not {view.shape}")
        elif name == "scale_b" and (1, *view.shape)[-2:] not in ((1, self.n), (1, 1)):
            raise ValueError(
                f"scale_b must be a scalar or have shape ({self.n},) or (..., 1, {self.n}), not {view.shape}"
            )
        elif name in ("alpha", "beta"):
            raise ValueError(f"{name} must be a scalar, but has shape {view.shape}")
        return view.broadcast((*self.batch, self.m, self.n), name)


def scale_like_result(factor: Any, a: Any, b: Any) -> Any:
    """Drops from a scale the axes that the result lacks because A or B is a vector. One element becomes a scalar."""
    if factor.size == 1:
        return factor.reshape(())
    factor = factor[..., 0, :] if a.ndim == 1 and factor.ndim > 1 else factor
    return factor[..., 0] if b.ndim == 1 else factor
