"""An array without its data, and the rules of shape that numpy.matmul applies to it."""

import itertools
from dataclasses import dataclass, replace

from anygemm.core.encoding import Coded, Encoding
from anygemm.core.matrix import MAX_ALIGNMENT, Matrix, byte_span
from anygemm.epilogue.typed_formula import Element
from anygemm.support.dtypes import DType

Shape = tuple[int, ...]
FACTORS = ("alpha", "beta", "scale_a", "scale_b")  # the arguments whose shapes have rules of their own


@dataclass(frozen=True)
class View:
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]  # bytes
    alignment: int = MAX_ALIGNMENT  # of the first element's address
    writable: bool = True
    conjugate: bool = False  # PyTorch's lazy forms: the values are the memory's, conjugated or negated
    negate: bool = False
    encoding: Encoding | None = None

    @classmethod
    def dense(cls, dtype: DType, shape: Shape) -> "View":
        """Row-major and compact."""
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
        return byte_span(self.shape, self.strides, self.dtype.itemsize)

    @property
    def may_overlap_itself(self) -> bool:
        """False for every slice or transpose of a compact array."""
        extent = self.dtype.itemsize
        for stride, size in sorted((abs(stride), size) for stride, size in zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < extent:
                return 0 not in self.shape
            extent += stride * (size - 1)
        return False

    def with_axis(self, from_end: int) -> "View":
        """With a new axis of length 1, ahead of the last `from_end` axes."""
        at = len(self.shape) - from_end
        return replace(
            self, shape=(*self.shape[:at], 1, *self.shape[at:]), strides=(*self.strides[:at], 0, *self.strides[at:])
        )

    def broadcast(self, shape: Shape, name: str) -> "View":
        """Stretched to `shape`. Every axis that is stretched, or has length 1, gets stride 0."""
        added = len(shape) - len(self.shape)
        if added < 0 or any(own not in (1, size) for own, size in zip(self.shape, shape[added:], strict=True)):
            raise ValueError(f"{name} has shape {self.shape}, which does not broadcast to the result's {shape}")
        if shape == self.shape and 1 not in shape:
            return self
        strides = (stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * added + tuple(strides))


@dataclass(frozen=True)
class Geometry:
    """The sizes of a product. A vector counts as one row of A or one column of B, an axis that the result lacks."""

    batch: Shape
    m: int
    n: int
    k: int
    a_is_vector: bool = False
    b_is_vector: bool = False

    @classmethod
    def of(cls, a: Shape, b: Shape, out: Shape | None = None) -> "Geometry":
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
        """As in NumPy, `out` may add batch axes for the operands to broadcast over."""
        filled = replace(self, batch=out[: len(out) - len(self.shape) + len(self.batch)])
        stretches = all(own in (1, size) for own, size in zip(self.batch[::-1], filled.batch[::-1], strict=False))
        if len(out) < len(self.shape) or filled.shape != out or not stretches:
            raise ValueError(f"out has the non-broadcastable shape {out}, but the result's is {self.shape}")
        return filled

    @property
    def shape(self) -> Shape:
        """The result's."""
        return self.batch + (self.m,) * (not self.a_is_vector) + (self.n,) * (not self.b_is_vector)

    def lhs(self, a: View) -> View:
        return a.broadcast((*self.batch, self.m, self.k), "a")

    def rhs(self, b: View) -> View:
        return (b.with_axis(0) if self.b_is_vector else b).broadcast((*self.batch, self.k, self.n), "b")

    def like_result(self, view: View, name: str) -> View:
        """`out` or an operand of the epilogue, as a batch of M x N matrices."""
        if name in FACTORS:
            return self._factor(view, name)
        view = view.broadcast(self.shape, name)
        view = view.with_axis(0) if self.b_is_vector else view
        return view.with_axis(1) if self.a_is_vector else view

    def _factor(self, view: View, name: str) -> View:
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
