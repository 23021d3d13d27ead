"""The teaching ladder: a series of kernels (*rungs*), each of which adds one optimisation to the one before.

The rungs are in templates/ladder, except for the top one, which is the production kernel. A rung runs only when the
caller names it. docs/guides/ladder.md explains and times them.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import Demands
from anygemm.generators.family import Family, NoConfig
from anygemm.generators.gpu import GpuDevice, GpuLaunch
from anygemm.generators.simt.base import SimtFamily
from anygemm.generators.simt.blocked import GpuBlocked, Tile
from anygemm.generators.simt.limits import workgroup_refusal
from anygemm.generators.simt.source import Kernel
from anygemm.support.sizes import ceil_div


class RungTile(NamedTuple):
    tile: int  # a workgroup computes tile x tile results
    tile_k: int  # the elements of K in a step, or 0 for a rung that uses no workgroup memory
    outputs: int  # the results that each thread computes


class Design(NamedTuple):
    """Describes one rung, whose template is templates/ladder/NAME.c."""

    name: str
    idea: str
    shapes: tuple[RungTile, ...]  # the first that the device can hold is used
    a_chunk: tuple[int, int] | None  # the most rows and columns of A in one access to global memory
    vector: int  # the most elements in one access along a row of B or of the result
    slots: float  # roughly the issue slots for each multiply-add, its share of the loads included


_BARE = (RungTile(16, 0, 1), RungTile(8, 0, 1))
_SQUARE = (RungTile(32, 32, 1), RungTile(16, 16, 1), RungTile(8, 8, 1))
_EIGHT = (RungTile(64, 32, 8), RungTile(32, 32, 8), RungTile(32, 8, 8))
_SIXTEEN = tuple(shape._replace(outputs=16) for shape in _EIGHT)
_REGISTER = (RungTile(64, 8, 64), RungTile(64, 8, 16), RungTile(32, 8, 16))
_DESIGNS = (
    Design("naive", "a thread for each output, neighbours down a column", _BARE, None, 1, 64),
    Design("coalesced", "neighbouring threads read neighbouring addresses", _BARE, None, 1, 11),
    Design("tiled", "square tiles in workgroup memory", _SQUARE, None, 1, 7),
    Design("rows", "eight outputs for each thread", _EIGHT, None, 1, 4),
    Design("vec4", "loads and stores of four elements", _EIGHT, (1, 4), 4, 3.5),
    Design("vec8", "loads and stores of eight elements", _SIXTEEN, (1, 8), 8, 3.3),
    Design("tile2d", "a 2-D register tile for each thread", _REGISTER, (1, 4), 4, 2),
    Design("tile2d_vec4_lhs", "the register tile, with A held as 4-vectors", _REGISTER, (4, 1), 4, 1.8),
    Design("tile2d_vec4", "the register tile, with both operands held as 4-vectors", _REGISTER, (4, 1), 4, 1.6),
)


class Rung(SimtFamily[NoConfig]):
    """The family of one rung below the top. It takes any type, layout, batch and epilogue, and never splits K."""

    config_type = NoConfig
    features = frozenset({Feature.BATCH_INVARIANCE, Feature.NO_DEPTH, Feature.COMPLEX, Feature.SYMMETRY})
    automatic = False

    def __init__(self, device: GpuDevice, rung: int, design: Design) -> None:
        super().__init__(device, design.name)
        self.rung, self.idea, self.design = rung, design.idea, design

    def limitation(self, problem: Problem) -> str | None:
        shape = self._shape(problem)
        return (
            super().limitation(problem)
            or self._shape_refusal(problem, shape)
            or self.split_refusal(problem, 1, 1)  # assumes the worst: one loop trip for each element of K
        )

    def configs(self, problem: Problem) -> Iterable[NoConfig]:
        return (NoConfig(),)

    def work(self, problem: Problem, config: NoConfig) -> Demands:
        # A multiply-add is 2 flops, a warp does 32 at once, and a core has 4 schedulers.
        slots = problem.flops / 2 / 32 * (self.design.slots + self.multiply_add_slots(problem) - 1)
        return {"issue": slots / 4 / self.device.cores * 1e9 / self.device.clock, "steps": problem.k / 8}

    def launch(self, kernel: Kernel, config: NoConfig) -> GpuLaunch:
        problem, shape, vector = kernel.problem, self._shape(kernel.problem), self.design.vector
        kernel.bind_factors(self.design.a_chunk, (vector, 1) if vector > 1 else None)
        kernel.bind_result((1, vector) if vector > 1 else None)
        group_count = problem.batch_count * ceil_div(problem.m, shape.tile) * ceil_div(problem.n, shape.tile)
        threads = shape.tile**2 // shape.outputs
        return kernel.launch(
            f"ladder/{self.design.name}.c",
            f"{group_count} tiles of {shape.tile}x{shape.tile}, {threads} threads each",
            group_count,
            threads,
            tile=shape.tile,
            tile_k=shape.tile_k,
            side=int(shape.outputs**0.5),
        )

    def _shape(self, problem: Problem) -> RungTile:
        shapes = self.design.shapes
        if self.device.emulated and shapes[0].outputs > 1:  # see GpuBlocked.emulated_tile
            return shapes[-1]
        return next((shape for shape in shapes if not self._shape_refusal(problem, shape)), shapes[-1])

    def _shape_refusal(self, problem: Problem, shape: RungTile) -> str | None:
        itemsize, threads = problem.accumulator.itemsize, shape.tile**2 // shape.outputs
        # A thread's sums may fill 64 registers. A workgroup may have 1024 threads with 32-bit sums, and proportionally
        # fewer with wider ones.
        if shape.outputs * itemsize > 256 or threads * itemsize > 4096:
            return f"its sums of {problem.accumulator} do not fit in registers"
        # The size is an upper bound for the two tiles, with their padding.
        return workgroup_refusal(self.device, threads, 2 * (shape.tile + 4) * (shape.tile_k + 4) * itemsize)


class TopRung(GpuBlocked):
    """The production kernel as a rung: it uses the first of its tiles that suits the device, and does not split K."""

    idea = "warp tiles and double buffering"
    automatic = False
    rung = len(_DESIGNS)

    def configs(self, problem: Problem) -> Iterator[Tile]:
        largest = self._suitable_tiles(problem.accumulator)[:1]
        return (tile for tile in largest if not self.config_refusal(problem, tile))


def ladder(device: GpuDevice) -> list[Family[Any]]:
    return [*(Rung(device, rung, design) for rung, design in enumerate(_DESIGNS)), TopRung(device, "warptile")]
