"""A `Distribution` generates the values of benchmark operands, as chosen with --dist."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from anygemm.core.views import View
from anygemm.profiler.check import Values
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

# Random operands repeat a pattern of this many elements, which costs far less than drawing every element. The length is
# a prime, so that a kernel with a faulty stride or a wrapped offset does not land on an equal value.
PERIOD = 262_147

# The parameters of each distribution, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    "gaussian": {"mean": 0, "stddev": 1},
    "uniform": {"min": -1, "max": 1},
    "sequential": {"start": 0, "delta": 1},
    "identity": {},
}
_FORMS = "uniform,min:a,max:b or gaussian,mean:m,stddev:s or sequential,start:s,delta:d or identity"


@dataclass(frozen=True)
class Distribution:
    kind: str = "random"  # "random" is standard normal for floats, and uniform over a byte's range for integers
    parameters: tuple[float, ...] = ()
    seed: int = 0

    @classmethod
    def parse(cls, text: str, seed: int = 0) -> "Distribution":
        kind, *settings = (part.strip() for part in text.lower().split(","))
        if kind == "random" and not settings:
            return cls(seed=seed)
        try:
            values = dict(_PARAMETERS[kind])
            values |= {name.strip(): float(value) for name, value in (setting.split(":") for setting in settings)}
        except (KeyError, ValueError):
            raise ValueError(f"bad distribution {text!r}; write {_FORMS}") from None
        if len(values) != len(_PARAMETERS[kind]):
            raise ValueError(f"unknown parameter in the distribution {text!r}; write {_FORMS}")
        if not all(abs(value) < 1e300 for value in values.values()):
            raise ValueError(f"the distribution {text!r} needs finite numbers")
        if values.get("min", 0) > values.get("max", 0) or values.get("stddev", 0) < 0:
            raise ValueError(f"the distribution {text!r} has min above max, or a negative stddev")
        return cls(kind, tuple(values.values()), seed)

    @property
    def is_periodic(self) -> bool:
        return self.kind not in ("sequential", "identity")

    def memory(self, view: View, role: int) -> Values:
        """Returns the bytes of an operand, including any gaps between its elements.

        `role` is the operand's number within its case. It enters the seed, so that A and B get different values.
        """
        dtype, shape, count = view.dtype, view.shape, view.span[1] // view.dtype.itemsize
        if self.is_periodic:
            return np.resize(self.pattern(dtype, role), count).view(np.uint8)
        if self.kind == "identity":
            values = np.eye(*(1, 1, *shape)[-2:], dtype=np.bool_).reshape(shape[-2:])
        else:
            values = self.parameters[0] + self.parameters[1] * np.arange(math.prod(shape)).reshape(shape)
        content = np.zeros(view.span[1], np.uint8)
        np.ndarray(shape, dtype, content, strides=view.strides)[...] = _convert(values, dtype)
        return content

    def pattern(self, dtype: DType, role: int) -> Values:
        """Returns the PERIOD values that a periodic distribution repeats."""
        return _pattern(self, dtype, role)


@functools.lru_cache(maxsize=16)
def _pattern(distribution: Distribution, dtype: DType, role: int) -> Values:
    random = np.random.default_rng([distribution.seed, role])
    if distribution.kind == "random" and dtypes.is_exact(dtype):
        low, high = {"b": (0, 2), "i": (-128, 128), "u": (0, 256)}[dtype.kind]
        return random.integers(low, high, PERIOD).astype(dtype)
    draw = random.uniform if distribution.kind == "uniform" else random.normal
    first, second = distribution.parameters or (0, 1)
    if dtype.kind == "c":
        return _convert(draw(first, second, 2 * PERIOD).view(complex), dtype)
    return _convert(draw(first, second, PERIOD), dtype)


def _convert(values: Values, dtype: DType) -> Values:
    with np.errstate(all="ignore"):
        return (np.rint(values).astype(np.int64) if dtypes.is_exact(dtype) else values).astype(dtype)
