"""This module measures a device's roofline: its peak arithmetic rate and its memory bandwidth.

The peak is the best rate that anygemm or any peer reaches on a large square product, or on any case of the run so far.
The bandwidth is the best that any of them reaches on a large matrix-vector product.
"""

from collections.abc import Sequence
from dataclasses import replace

from anygemm.profiler.cases import Case, OperandFormat, default_result
from anygemm.profiler.clock import Schedule
from anygemm.profiler.measure import Bench
from anygemm.profiler.results import OURS, Roof, Row
from anygemm.profiler.selection import DEFAULT

# The side of a quick trial square, and the sides at which the peak may then be measured.
_TRIAL_SIDE, _SIDES = 512, (4096, 2048, 1024)
_LONGEST_CALL = 0.06  # seconds; off CUDA, the largest square that is expected to take no longer is used


class Roofs:
    """Measures each ceiling once, when it is first needed."""

    def __init__(self, bench: Bench) -> None:
        self._bench = Bench(bench.runtime, bench.rivals, Schedule(iterations=15, rounds=5), verify=False)
        self._is_cuda = bench.runtime.device.kind == "cuda"
        self._peaks: dict[Case, float | None] = {}
        self._bandwidth: float | None = None

    def above(self, rows: Sequence[Row]) -> Roof | None:
        """Returns the ceilings for the rows of one case, or None if none was timed or a square of its types fails."""
        case, times = rows[0].case, [row.timing.seconds for row in rows if row.timing]
        if not times:
            return None
        a, b = OperandFormat(case.a.type), OperandFormat(case.b.type, "col")
        square = Case(_TRIAL_SIDE, _TRIAL_SIDE, _TRIAL_SIDE, a, b, default_result(a, b), precision=case.precision)
        if square not in self._peaks:
            self._peaks[square] = self._peak(square)
        if self._bandwidth is None:
            # The float32 matrix takes 1 GiB on CUDA and 128 MiB elsewhere, so that it streams from memory.
            stream = Case.of(65536 if self._is_cuda else 8192, 1, 4096)
            self._bandwidth = max((stream.byte_count / time for time in self._seconds(stream).values()), default=0)
        peak = self._peaks[square]
        if peak and not case.symmetric:  # a symmetric product may skip half of the operations that it is credited with
            peak = self._peaks[square] = max(peak, case.flops / min(times))
        return Roof(peak, self._bandwidth) if peak and self._bandwidth else None

    def _peak(self, square: Case) -> float | None:
        side, provider = _SIDES[0], None
        if not self._is_cuda:  # the device or a peer may be slow, so a trial picks the size and the provider
            if not (trial := self._seconds(square)):
                return None
            provider = min(trial, key=trial.__getitem__)
            affordable = _TRIAL_SIDE * (_LONGEST_CALL / trial[provider]) ** (1 / 3)
            side = next((side for side in _SIDES if side <= affordable), _TRIAL_SIDE)
        square = replace(square, m=side, n=side, k=side)
        return max((square.flops / time for time in self._seconds(square, provider).values()), default=None)

    def _seconds(self, case: Case, provider: str | None = None) -> dict[str, float]:
        """Times the case on every provider that can compute it, or on just the one that is named."""
        bench = replace(self._bench, rivals=[rival for rival in self._bench.rivals if provider in (None, rival[0])])
        rows = bench.measure(case, [DEFAULT] if provider in (None, OURS) else [])
        return {row.provider: row.timing.seconds for row in rows if row.timing}
