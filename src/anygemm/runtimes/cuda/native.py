"""This module does `CudaLauncher`'s work in generated host code, so that a repeated call can launch without Python.

The generated call in `runtimes/cpu/native` runs `Enqueue`, one routine that serves every kernel. A *record* tells the
routine what to launch:

    | _Head | CUlaunchConfig | the offset of each argument | ArgumentPatches | the bytes of the ArgumentBlock |
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.generators.cpu.ir.code import I8, I32, WORD, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import SCALAR_BYTES, Routine
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.pool import for_ever
from anygemm.runtimes.cuda.arguments import POINTER, SCALAR, TENSOR_MAP_SIZE, ArgumentBlock, ArgumentPatch
from anygemm.runtimes.cuda.driver import CONFIG_BYTES, STREAM_FIELD, address_of
from anygemm.support.sizes import round_up

_MOST_ARGUMENT_BYTES = 4096  # the room on the routine's stack for the arguments, and again for the pointers to them


class _Head(NamedTuple):
    """The first words of a record. A field named after a driver function holds that function's address."""

    cuCtxGetCurrent: int
    cuStreamIsCapturing: int
    cuTensorMapReplaceAddress: int
    cuLaunchKernelEx: int
    context: int
    function: int
    argument_count: int
    patch_count: int
    argument_bytes: int


@dataclass(frozen=True)
class Enqueue(Routine):
    """The routine `(pool, record, addresses, scalars, stream)`, which patches a copy of the arguments and launches.

    It is called like the CPU's `PoolLaunch`, but ignores `pool`. It returns 0 if it has queued the kernel. It returns
    1, with nothing queued, if another context is current, the stream is capturing, or the driver reports an error.
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "pool record addresses scalars stream") as code:
            _, record, addresses, scalars, stream = code.arguments
            head, current, config = Record(record, _Head), code.room(WORD), code.room(CONFIG_BYTES)
            _require_zero(code.call(head.cuCtxGetCurrent, current))
            with code.when(current.load().differs(head.context)):
                code.leave(1)
            with code.when(stream.differs(0)):  # a capture is left to Python, which inspects the graph's nodes
                _require_zero(code.call(head.cuStreamIsCapturing, stream, current))
                _require_zero(current.load())  # the capture status, which is 0 if there is no capture
            code.copy(config, given := record + WORD * len(_Head._fields), CONFIG_BYTES)
            (config + STREAM_FIELD).store(stream)

            offsets, patch_bytes = given + CONFIG_BYTES, WORD * len(ArgumentPatch._fields)
            patches = offsets + head.argument_count * WORD
            template = patches + head.patch_count * patch_bytes
            # The arguments are copied to the stack, aligned for any TMA descriptors among them.
            block = (code.room(_MOST_ARGUMENT_BYTES + TENSOR_MAP_SIZE) + (TENSOR_MAP_SIZE - 1)) & -TENSOR_MAP_SIZE
            code.copy(block, template, head.argument_bytes)
            with code.loop(patches, template, patch_bytes) as address:
                _apply(code, Record(address, ArgumentPatch), block, addresses, scalars, head)
            table = code.room(_MOST_ARGUMENT_BYTES)
            with code.loop(0, head.argument_count * WORD, WORD) as offset:
                (table + offset).store(block + (offsets + offset).load())
            _require_zero(code.call(head.cuLaunchKernelEx, config, head.function, table, 0))


def _require_zero(status: Value) -> None:
    """Emits code that returns 1 from the routine if the low 32 bits of `status` are not 0."""
    with status.code.when(status.resized(I32).differs(0)):
        status.code.leave(1)


def _apply(code: Code, patch: Record, block: Value, addresses: Value, scalars: Value, head: Record) -> None:
    """Emits code that applies one `ArgumentPatch` to the arguments at `block`."""
    target = block + patch.offset
    with code.either(patch.kind.equals(SCALAR)) as (scalar, array):
        with scalar, code.loop(0, patch.extent) as byte:
            (target + byte).store((scalars + patch.source * SCALAR_BYTES + byte).load(I8))
        with array:
            address = (addresses + patch.source * WORD).load() + patch.extent
            with code.either(patch.kind.equals(POINTER)) as (pointer, tensor_map):
                with pointer:
                    target.store(address)
                with tensor_map:
                    _require_zero(code.call(head.cuTensorMapReplaceAddress, target, address))


def native_launch(context: int, function: int, config: bytes, block: ArgumentBlock) -> bytes | None:
    """Returns the address of `Enqueue` followed by a launch's record, or None if the arguments are too large."""
    content = bytes(block.content).ljust(round_up(len(block.content), WORD), b"\0")
    if max(len(content), len(block.starts) * WORD) > _MOST_ARGUMENT_BYTES:
        return None
    functions = [address_of(name) for name in _Head._fields if name.startswith("cu")]
    head = _Head._make([*functions, context, function, len(block.starts), len(block.patches), len(content)])
    before = for_ever(compiled(Enqueue(GENERIC))).address, *head
    after = *block.starts, *(word for patch in block.patches for word in patch)
    return struct.pack(f"{len(before)}Q", *before) + config + struct.pack(f"{len(after)}q", *after) + content
