"""Makes the data with which an exported example checks its product, by the profiler's reference and error bounds.

Each input repeats a short pattern of bytes. For some elements of the result, the example is given the least and the
greatest value that a correct kernel may store.
"""

import base64
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from anygemm.core.encoding import LINES
from anygemm.profiler import check, weights
from anygemm.profiler.cases import Case
from anygemm.profiler.check import Values
from anygemm.profiler.data import Distribution
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_PERIOD = 509  # the elements in a pattern: a prime, so that a wrong stride lands on other values
_WEIGHT_PERIOD = 3 * LINES  # the columns of quantised weights that later columns repeat, which are whole panels
_MOST_TERMS = 2**26  # the multiply-adds that the reference may take


class Sample(NamedTuple):
    offset: int  # in bytes, of an element of the result, or of one part of a complex element
    lowest: float
    highest: float


class ExampleData(NamedTuple):
    patterns: dict[str, bytes]  # by the name of an input
    samples: list[Sample]
    result: DType  # the type of a sample

    @property
    def float_format(self) -> tuple[int, int] | None:
        """The exponent bits and the fraction bits of the result, if that is a float narrower than float32."""
        if self.result not in dtypes.FLOATS or self.result.itemsize > 2:
            return None
        return (facts := ml_dtypes.finfo(self.result)).nexp, facts.nmant

    def for_javascript(self) -> dict[str, Any]:
        """Returns the data as `templates/checking.js` takes it."""
        kind = "Float" if self.result in dtypes.FLOATS and not self.float_format else "Uint"
        return {
            "patterns": {name: base64.b64encode(pattern).decode() for name, pattern in self.patterns.items()},
            "samples": self.samples,
            "getter": f"get{'Int' if self.result.kind == 'i' else kind}{8 * self.result.itemsize}",
            "floatFormat": self.float_format,
        }


def data_for(case: Case, most_samples: int = 256) -> ExampleData:
    out = case.arrays["out"]
    # Narrow floats get small values, so that a long sum does not overflow.
    spread = min(1, case.k**-0.25) if out.dtype.itemsize < 4 else 1
    floats = Distribution("gaussian", (0, spread))
    views = {name: view for name, view in case.arrays.items() if name not in ("out", "codes")}
    patterns = {
        name: (Distribution() if dtypes.is_exact(view.dtype) else floats).pattern(view.dtype, role)[:_PERIOD]
        for role, (name, view) in enumerate(views.items())
    }
    stored = {name: pattern.tobytes() for name, pattern in patterns.items()}
    if case.b.weights:
        drawn = weights.drawn(floats, *case.b.quantised_as, min(case.n, _WEIGHT_PERIOD), case.k)
        stored["b"], patterns["b"] = drawn._content().tobytes(), drawn.dequantize().astype(case.a.dtype).ravel()

    def read(name: str, *indices: Values) -> Values:
        view = views[name]
        axes = zip(indices[-len(view.shape) :], view.shape, view.strides, strict=True)
        places = sum(index % size * (stride // view.dtype.itemsize) for index, size, stride in axes)
        return patterns[name][places % len(patterns[name])]

    count = max(min(most_samples, _MOST_TERMS // case.k), 8)
    positions = check.sample_positions(out.shape, count, count)
    *batch, rows, columns = (index[:, None, None] for index in positions)
    depth = np.arange(case.k)
    sums = check.reference_sums(read("a", *batch, rows, depth[None]), read("b", *batch, depth[:, None], columns))
    sums = sums._replace(is_quantised=bool(case.b.weights))
    addends = [read(name, *batch, rows, columns) for name in ("c", "bias") if name in views]
    epilogue = None if case.is_plain else case.epilogue
    expected, bound = check.expectation(sums, out.dtype, case.precision, epilogue, addends)

    offsets = sum(index * stride for index, stride in zip(positions, out.strides, strict=True))
    part, samples = dtypes.part_of(out.dtype), list[Sample]()
    for number, values in enumerate((expected.real, expected.imag) if out.dtype.kind == "c" else (expected,)):
        limits = (values, values) if bound is None else (_stored(values - bound, part), _stored(values + bound, part))
        lowest, highest = (each.astype(float).ravel().tolist() for each in limits)
        samples += map(Sample, np.add(offsets, number * part.itemsize).tolist(), lowest, highest)
    # A value that overflows the result's type says nothing about the sum.
    return ExampleData(stored, [each for each in samples if np.isfinite(each).all()], part)


@np.errstate(all="ignore")
def _stored(values: Values, dtype: DType) -> Values:
    """Rounds floats to the result's type as a kernel does, which saturates an integer."""
    if dtype.kind in "iu":
        return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)
