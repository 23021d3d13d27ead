"""A device's ceilings, measured: the best that we or any peer do on a large square and on a matrix-vector product."""

from dataclasses import replace

from anygemm.profiler.cases import Case, Operand, default_result
from anygemm.profiler.measure import Bench
from anygemm.profiler.results import Roof
from anygemm.profiler.timing import Schedule

_LONGEST_CALL = 0.2  # seconds


class Roofs:
    """Measures each ceiling once, when it is first needed."""

    def __init__(self, bench: Bench) -> None:
        self._bench = Bench(bench.runtime, bench.rivals, Schedule(rounds=5), verify=False)
        self._seconds: dict[Case, float | None] = {}

    def above(self, case: Case) -> Roof | None:
        """The ceilings for the types of a case, or None if nothing here can multiply them."""
        a, b = Operand(case.a.type), Operand(case.b.type, "col")
        square = Case(4096, 4096, 4096, a, b, default_result(a, b), precision=case.precision)
        is_cuda = self._bench.runtime.device.kind == "cuda"
        if not is_cuda:  # the device may be slow, so a small square sets the size
            small = self._best(replace(square, m=512, n=512, k=512)) or _LONGEST_CALL
            side = next((side for side in (4096, 2048, 1024) if small * (side / 512) ** 3 < _LONGEST_CALL), 512)
            square = replace(square, m=side, n=side, k=side)
        stream = Case.of(32768 if is_cuda else 8192, 1, 4096)
        square_seconds, stream_seconds = self._best(square), self._best(stream)
        if not (square_seconds and stream_seconds):
            return None
        return Roof(square.flops / square_seconds, stream.byte_count / stream_seconds)

    def _best(self, case: Case) -> float | None:
        if case not in self._seconds:
            rows = self._bench.measure(case)
            self._seconds[case] = min((row.timing.seconds for row in rows if row.timing), default=None)
        return self._seconds[case]
