"""The teaching ladder: each rung, in templates/ladder, adds one idea to the one before. docs/ladder.md explains."""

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
    tile: int  # a workgroup's results, along each side
    tile_k: int  # 0 for a rung that uses no workgroup memory
    outputs: int  # for each thread


class Design(NamedTuple):
    name: str
    idea: str
    shapes: tuple[RungTile, ...]  # the first that the device can hold is used
    a_chunk: tuple[int, int] | None  # the most rows and columns of A in one access to global memory
    vector: int  # likewise along the rows of B and of the result
    slots: float  # issue slots for each multiply-add, about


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
    """Like every rung, it takes any type, layout, batch and epilogue. It never splits K."""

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
            or self.split_refusal(problem, 1, 1)  # the loop within a tile counts too
        )

    def configs(self, problem: Problem) -> Iterable[NoConfig]:
        return (NoConfig(),)

    def work(self, problem: Problem, config: NoConfig) -> Demands:
        slots = problem.flops / 2 / 32 * (self.design.slots + self.multiply_add_slots(problem.accumulator) - 1)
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
        if shape.outputs * itemsize > 256 or threads * itemsize > 4096:
            return f"its sums of {problem.accumulator} do not fit in registers"
        return workgroup_refusal(self.device, threads, 2 * (shape.tile + 4) * (shape.tile_k + 4) * itemsize)


class TopRung(GpuBlocked):
    """The production kernel, held to its largest tile and to one split."""

    idea = "warp tiles and double buffering"
    automatic = False
    rung = len(_DESIGNS)

    def configs(self, problem: Problem) -> Iterator[Tile]:
        largest = self._suitable_tiles(problem.accumulator)[:1]
        return (tile for tile in largest if not self.config_refusal(problem, tile))


def ladder(device: GpuDevice) -> list[Family[Any]]:
    return [*(Rung(device, rung, design) for rung, design in enumerate(_DESIGNS)), TopRung(device, "warptile")]
