"""The AMX micro-kernel, which keeps 32 x 32 sums in four of the eight tile registers.

Each iteration covers 16 steps along K. It loads two tiles of A and two of B, and issues four tile products:

               tmm6  tmm7    B
    A   tmm4   tmm0  tmm1
        tmm5   tmm2  tmm3    this row is left out if the strip has at most 16 rows

The operands are always packed and the sums are always in the scratch buffer. All are padded to whole tiles, so the
kernel needs no masks. `arithmetic.py` defines words and steps.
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
_PREFETCHES = 4  # prefetches of the next strip's A in each iteration along K
_A, _B = 4, 6  # the first tile register of each operand; the sums are in registers 0 to 3


def _instruction(code: Code, name: str, *inputs: int | Value) -> None:
    """Emits an AMX instruction. An input that is a Python integer is the number of a tile register."""
    operands = (each if isinstance(each, Value) else code.constant(each, I8) for each in inputs)
    code.intrinsic(f"llvm.x86.{name}", VOID, *operands)


@dataclass(frozen=True)
class TileProducts(Routine):
    """Generates the AMX micro-kernel. The entry takes the address of a `Strip`."""

    arithmetic: Arithmetic

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "strip") as code:
            strip = Record(code.arguments[0], Strip)
            # The operand of `ldtilecfg`: palette 1, then the bytes in a row of each register (16 bits each), then the
            # rows of each register. Eight of the 16 entries in each list are used.
            palette = [1] + [0] * 15 + [ROW_BYTES, 0] * 8 + [0] * 16 + [TILE] * 8 + [0] * 8
            # Other libraries configure the tiles too, and ggml does so only once for each thread. So the caller's
            # configuration is saved here and restored at the end.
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
        """Emits the loop across the strip's columns, for a strip that is `tall` (1 or 2) tile registers high."""
        a, b = self.arithmetic.a, self.arithmetic.b
        multiply = "tdpbf16ps" if a == dtypes.BFLOAT16 else f"tdpb{a.kind}{b.kind}d".replace("i", "s")
        a_row, b_step, pitch = strip.a_row, strip.b_step, strip.sums_pitch
        steps = (strip.depth + (self.arithmetic.group - 1)) // self.arithmetic.group
        first_a, panel = strip.a.pointer(), code.variable(strip.b.pointer())
        # The next strip's A and sums would come from L3, so they are prefetched into L2 bit by bit during this strip.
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
                # Rows 32 to 63 of the sums are the next strip's. Each iteration prefetches one of them.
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
