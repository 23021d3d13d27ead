"""The AMX micro-kernel: 32 x 32 sums in four tile registers, fed by two tiles of A and two of B for each 16 steps.

It only ever sees packed blocks and scratch sums, all padded to whole tiles, so it has no edge cases.
"""

from dataclasses import dataclass

from llvmlite import ir

from anygemm.generators.cpu.ir.code import I8, VOID, Code, Record, Value, vector
from anygemm.generators.cpu.launch import Routine
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic
from anygemm.generators.cpu.microkernels.outer import Strip
from anygemm.support import dtypes

TILE = 16  # a tile register holds this many rows of this many words
ROW_BYTES = 64
_PREFETCHES = 4  # of A, for each round of tile products
_A, _B = 4, 6  # the first registers for each operand; the sums are in 0 to 3


def _instruction(code: Code, name: str, *inputs: int | Value) -> None:
    """Numbers among the inputs name tile registers."""
    operands = (each if isinstance(each, Value) else code.constant(each, I8) for each in inputs)
    code.intrinsic(f"llvm.x86.{name}", VOID, *operands)


@dataclass(frozen=True)
class TileProducts(Routine):
    """(strip)"""

    arithmetic: Arithmetic

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "strip") as code:
            strip = Record(code.arguments[0], Strip)
            # Other libraries configure the tiles too, and ggml just once for a thread, so theirs is put back.
            palette = [1] + [0] * 15 + [ROW_BYTES, 0] * 8 + [0] * 16 + [TILE] * 8 + [0] * 8
            configuration, theirs = (code.reserve(vector(I8, len(palette))) for _ in range(2))
            _instruction(code, "sttilecfg", theirs)
            configuration.store(code.constant(palette, vector(I8, len(palette))))
            _instruction(code, "ldtilecfg", configuration)
            with code.either(strip.rows > TILE) as (tall, short):
                with tall:
                    self._tiles(code, strip, 2)
                with short:
                    self._tiles(code, strip, 1)
            _instruction(code, "ldtilecfg", theirs)

    def _tiles(self, code: Code, strip: Record, tall: int) -> None:
        a, b = self.arithmetic.a, self.arithmetic.b
        multiply = "tdpbf16ps" if a == dtypes.BFLOAT16 else f"tdpb{a.kind}{b.kind}d".replace("i", "s")
        a_row, b_step, pitch = strip.a_row, strip.b_step, strip.sums_pitch
        steps = (strip.depth + (self.arithmetic.group - 1)) // self.arithmetic.group
        first_a, panel = strip.a.pointer(), code.variable(strip.b.pointer())
        # The next strip's A and sums come from the last cache, so they are fetched bit by bit during this one.
        next_a, next_sums = code.variable(first_a + strip.a_ahead), pitch * strip.far
        iterations = (strip.columns + (2 * TILE - 1)) // (2 * TILE) * (steps // TILE + 1)
        prefetch_stride = (strip.a_ahead // (iterations * _PREFETCHES) + 1).at_most(ROW_BYTES)
        with code.loop(0, strip.columns, 2 * TILE) as column:
            corner = strip.sums.pointer() + column * 4
            sums = {2 * i + j: corner + (pitch * (i * TILE) + j * ROW_BYTES) for i in range(tall) for j in (0, 1)}
            with code.either(strip.accumulate.differs(0)) as (resume, begin):
                with resume:
                    for register, address in sums.items():
                        _instruction(code, "tileloadd64", register, address, pitch)
                with begin:
                    for register in sums:
                        _instruction(code, "tilezero", register)
            with code.loop(0, steps, TILE) as step:
                for _ in range(_PREFETCHES):
                    next_a.get().prefetch(level=2)
                    next_a.add(prefetch_stride)
                for j in (0, 1):
                    (corner + (next_sums * ((step // TILE | 2 * TILE) % (4 * TILE)) + j * ROW_BYTES)).prefetch(level=2)
                a_tile, b_tile = first_a + step * ROW_BYTES, panel.get() + step * b_step
                for i in range(tall):
                    _instruction(code, "tileloadd64", _A + i, a_tile + a_row * (i * TILE), code.integer(ROW_BYTES))
                    for j in (0, 1):
                        if i == 0:  # the hint keeps B, which streams by, from pushing A out of the first cache
                            _instruction(code, "tileloaddt164", _B + j, b_tile + j * ROW_BYTES, b_step)
                        _instruction(code, multiply, 2 * i + j, _A + i, _B + j)
            for register, address in sums.items():
                _instruction(code, "tilestored64", register, address, pitch)
            panel.add(strip.b_panel)
