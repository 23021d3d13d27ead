"""`Operands` allocates and fills a case's arrays on a device, and checks the result that a kernel leaves in them."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from anygemm.ops.quantised.weights import Quantized
from anygemm.profiler import check
from anygemm.profiler.cases import Case, EinsumCase
from anygemm.profiler.check import Positions, Sums, Values, Verdict
from anygemm.profiler.data import Distribution
from anygemm.profiler.pools import DevicePool, HostPool, OperandPool
from anygemm.profiler.weights import contents
from anygemm.runtimes.runtime import Runtime
from anygemm.support import storage

_WHOLE_RESULT = 2**17  # a result with more elements than this is only sampled
# The budget of multiply-adds for a sampled reference, by kind of device. Other kinds sum on the host, and get 2**25.
_SAMPLED_TERMS = {"cuda": 2**27}


class Operands:
    """Holds a pool for each of a case's arrays. All but `out` are filled with data."""

    def __init__(self, case: Case, runtime: Runtime, distribution: Distribution | None = None) -> None:
        self.case, self.runtime = case, runtime
        require_memory(case, runtime)
        self.pools: dict[str, OperandPool] = {}
        distribution = distribution or Distribution()
        given = contents(distribution, *case.b.quantised_as, case.arrays["b"]) if case.b.weights else {}
        for role, (name, view) in enumerate(case.arrays.items()):
            is_twin = name == "b" and case.symmetric
            self.pools[name] = self.a.seen_as(view) if is_twin else _pool_type(runtime)(runtime, view)
            if name != "out" and not is_twin:
                self.pools[name].fill(given.get(name, distribution), role)
        self.codes = self.pools.pop("codes", None)  # anygemm reads a quantised B from here; peers read the pool "b"
        self.out = self.pools["out"]
        self.addends = {name: self.pools[name] for name in ("c", "bias") if name in self.pools}

    @property
    def a(self) -> OperandPool:
        return self.pools["a"]

    @property
    def b(self) -> OperandPool:
        return self.pools["b"]

    @functools.cached_property
    def largest_term(self) -> int:
        """The largest magnitude that an element of A times an element of B can have, for integer operands."""
        return math.prod(max(int(each.max()), -int(each.min())) for each in (self.a.numpy(), self.b.numpy()))

    def rotation(self, copies: dict[str, list[Any]] | None = None) -> list[dict[str, Any]]:
        """Returns the keyword arguments for each turn. Later turns go through the same list again.

        By default the arrays are in the form that anygemm takes. A peer may pass its own views of each pool as
        `copies`.
        """
        if not copies:
            copies = {name: pool.arrays for name, pool in self.pools.items()}
            if self.codes:
                copies["b"] = [Quantized(each, self.case.weights_view, np.asarray) for each in self.codes.arrays]
        turns = range(max(map(len, copies.values())))
        return [{name: arrays[turn % len(arrays)] for name, arrays in copies.items()} for turn in turns]

    def verify(self) -> Verdict:
        """Checks the result of turn 0."""
        positions, sums, addends = self._reference
        epilogue = None if self.case.is_plain else self.case.epilogue
        result = self.out.numpy()[None][positions] if isinstance(self.case, EinsumCase) else _take(self.out, positions)
        sums = sums._replace(is_quantised=bool(self.codes))
        return check.judge(result, sums, self.case.precision, epilogue, addends, positions)

    @functools.cached_property
    def _reference(self) -> tuple[Positions | None, Sums, list[Values]]:
        """The positions to check (None for all), with the reference sums and the epilogue's addends at them."""
        case, kind, positions = self.case, self.runtime.device.kind, None
        if isinstance(case, EinsumCase):
            return *case.einsum.reference([pool.numpy() for pool in self.pools.values() if pool is not self.out]), []
        if kind == "cuda" or math.prod(self.out.shape) > _WHOLE_RESULT or case.flops > 2 * check.WHOLE_LIMIT:
            # Take as many samples as the budget allows at this K, but from 64 to 16,384.
            most = min(max(_SAMPLED_TERMS.get(kind, 2**25) // case.k, 64), 2**14)
            positions = check.sample_positions(self.out.shape, min(most, 2048), most)
        return positions, self.a.sums(self.b, positions), [_take(pool, positions) for pool in self.addends.values()]

    def save(self, path: Path) -> None:
        """Writes the arrays of turn 0 as an .npz file, with the types that NumPy lacks widened to float32."""
        arrays: dict[str, Any] = {name: pool.numpy() for name, pool in self.pools.items()}
        widened = {name: each.astype(np.float32) for name, each in arrays.items() if each.dtype.isbuiltin == 2}
        with storage.blaming(path), storage.replacing(path) as file:
            np.savez(file, **(arrays | widened))


def _take(pool: OperandPool, positions: Positions | None) -> Values:
    return pool.numpy() if positions is None else pool.take(positions)


def _pool_type(runtime: Runtime) -> type[OperandPool]:
    if runtime.device.kind == "cuda":
        from anygemm.profiler.cuda import CudaPool

        return CudaPool
    return HostPool if runtime.device.kind == "cpu" else DevicePool


def require_memory(case: Case, runtime: Runtime) -> None:
    """Raises MemoryError if a case's operands would not fit.

    The check comes before any allocation, because a host that overcommits grants the memory and then kills the process.
    """
    limits = [getattr(runtime.device, "memory", math.inf)]
    if runtime.device.kind != "cuda":
        limits.append(_host_memory() / 3)  # filling, checking and the peers' casts make copies
    if (needed := sum(view.span[1] for view in case.arrays.values())) > min(limits):
        raise MemoryError(f"its operands take {needed / 1e9:.3g} GB; there is room for {min(limits) / 1e9:.3g}")


@functools.cache
def _host_memory() -> float:
    """Returns the bytes of physical memory, or the container's limit if that is lower."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf, and does not overcommit
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
