"""Links a product's routines into one object file, with a driver that runs their tasks on the caller's threads.

The workspace holds the plan's buffers, and then a scratch buffer for each thread. A launch's record depends on the
number of threads, so the object holds a table of records for each launch.
"""

import functools
import itertools
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.export.product import WORKSPACE, ExportedProduct
from anygemm.export.rendering import render
from anygemm.generators.cpu.ir.code import CACHE_LINE, I64, WORD, Code, Record, Value
from anygemm.generators.cpu.isa import CpuDevice, InstructionSet
from anygemm.generators.cpu.launch import SCRATCH_BYTES, RecordHead, Routine, Words, packed_scalars
from anygemm.runtimes.cpu import jit, machine
from anygemm.runtimes.cpu.host import AMX_REQUEST
from anygemm.runtimes.cpu.llvm import binding, entered
from anygemm.runtimes.cpu.pool import HEADER_BYTES, SharedWork, claim_tasks, run_task
from anygemm.support.sizes import round_up

MOST_THREADS = 256
_THREAD_BYTES = round_up(HEADER_BYTES + SCRATCH_BYTES, 4096)
_NO_AMX = -1  # returned if the system refuses AMX's registers


class _Team(NamedTuple):
    """What the threads of one launch are given."""

    work: int  # the address of the `SharedWork`
    buffers: int  # the address of the first thread's scratch buffer


def files_for(product: ExportedProduct) -> Mapping[str, str | bytes]:
    assert isinstance(product.device, CpuDevice)
    isa, driver = product.device.isa, Driver(product.device.isa, product)
    # The workspace may start anywhere, so there is room to align it.
    sizes = {"fixed_bytes": product.workspace_bytes + CACHE_LINE, "thread_bytes": _THREAD_BYTES}
    return {
        f"{product.name}.h": render("cpu.h", product, isa=isa, most_threads=driver.most_threads, **sizes),
        f"{product.name}.o": entered(lambda: _linked(driver)),
    }


def _triple(isa: InstructionSet) -> str:
    """Returns LLVM's name for this system, on the architecture that has the instruction set."""
    processor, _, system = binding.get_process_triple().partition("-")
    if isa.features and isa.has("neon") != (platform.machine().lower() in ("aarch64", "arm64")):
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        processor = "aarch64" if isa.has("neon") else "x86_64"
    return f"{processor}-{system}"


def _linked(driver: "Driver") -> bytes:
    """Compiles the driver and its routines as position-independent code. Only the driver's entries are global."""
    module = binding.parse_assembly(driver.llvm_ir())
    for routine, symbol in driver.symbols.items():
        part = binding.parse_assembly(routine.llvm_ir())
        part.get_function(routine.name).name = symbol
        module.link_in(part)
    for symbol in driver.symbols.values():
        module.get_function(symbol).linkage = "internal"
    return jit.emitted(module, jit.target_machine(driver.isa, _triple(driver.isa), is_relocatable=True))


@dataclass(frozen=True)
class Driver(Routine):
    """The functions that the header declares, which `templates/cpu.h` describes."""

    product: ExportedProduct

    def __repr__(self) -> str:
        return self.product.name

    @property
    def most_threads(self) -> int:
        return max(map(len, self._records))

    @functools.cached_property
    def _records(self) -> list[list[tuple[Routine | int, ...]]]:
        """Each launch's record for each number of threads, from 1 to the most that the launch has work for."""
        return [
            [tuple(launch.record(threads)) for threads in range(1, min(launch.useful_threads, MOST_THREADS) + 1)]
            for launch, _ in self.product.launches
        ]

    @functools.cached_property
    def symbols(self) -> dict[Routine, str]:
        """The symbol of each routine that a record names. The dot keeps it apart from any name in C."""
        words = (word for records in self._records for record in records for word in record)
        routines = dict.fromkeys(word for word in words if isinstance(word, Routine))
        return {routine: f"{routine.name}.{number}" for number, routine in enumerate(routines)}

    def define(self, module: ir.Module) -> None:
        name, arrays = self.product.name, " ".join([*(array.name for array in self.product.arrays), WORKSPACE])
        declared = {routine: ir.Function(module, ir.FunctionType(I64, []), at) for routine, at in self.symbols.items()}
        member = self._member(module)
        with Code(module, self.isa, f"{name}_on_threads", f"{arrays} threads run_team pool") as threaded:
            self._request_amx(threaded)
            with machine.ieee_mode(threaded):
                self._launches(threaded, member, declared)
        with Code(module, self.isa, name, arrays) as alone:
            alone.leave(alone.call(threaded, *alone.arguments, 1, 0, 0))

    def _member(self, module: ir.Module) -> Code:
        """Defines what one thread does. It starts with the task of its own number, and then claims others."""
        with self.helper(module, "team.member", "team thread") as code, machine.ieee_mode(code):
            team, thread = Record(code.arguments[0], _Team), code.arguments[1]
            work, buffer = Record(team.work, SharedWork), team.buffers + thread * _THREAD_BYTES
            with code.when(thread < Record(work.record, RecordHead).tasks):
                run_task(work, thread, buffer)
                claim_tasks(work, buffer)
        return code

    def _request_amx(self, code: Code) -> None:
        """Generates the request for AMX's tile registers that Linux requires of a process, until one succeeds."""
        if self.isa.has("amx-tile") and "linux" in binding.get_process_triple():
            is_granted = _table(code, [I64(0)], is_constant=False).pointer()
            with code.when(Value(code, code.builder.load_atomic(is_granted.ir, "acquire", WORD, typ=I64)).equals(0)):
                with code.when(code.intrinsic("syscall", I64, *map(code.integer, AMX_REQUEST)).differs(0)):
                    code.leave(_NO_AMX)
                code.builder.atomic_rmw("xchg", is_granted.ir, I64(1), "release")

    def _launches(self, code: Code, member: Code, declared: Mapping[Routine, ir.Function]) -> None:
        product, (*_, workspace, threads, run_team, pool) = self.product, code.arguments
        starts = {array.name: address for array, address in zip(product.arrays, code.arguments, strict=False)}
        starts[WORKSPACE] = (workspace + CACHE_LINE - 1) & -CACHE_LINE
        packed = packed_scalars(product.scalars)
        scalars = _table(code, [I64(word) for word in memoryview(packed).cast("q")])
        addresses = code.room(WORD * len(product.launches[0].addresses))
        buffers = starts[WORKSPACE] + product.workspace_bytes
        work = code.record(SharedWork, addresses=addresses, scalars=scalars, shared=buffers + HEADER_BYTES, watch=0)
        team = code.record(_Team, work=work.address, buffers=buffers)
        for each, records in zip(product.launches, self._records, strict=True):
            for slot, (array, offset) in enumerate(each.addresses):
                (addresses + slot * WORD).store(starts[array] + offset)
            choice = threads.at_least(1).at_most(len(records)) - 1
            head = Record((_record_table(code, records, declared) + choice * WORD).load(), RecordHead)
            members = head.threads.at_most(head.tasks).at_most(choice + 1).at_least(1)
            work.update(record=head.address, next_task=members)
            with code.either(members > 1) as (together, alone):
                with together:
                    code.call(run_team, pool, members, Value(code, member.function.ptrtoint(I64)), team.address)
                with alone:
                    code.call(member, team.address, 0)
            with code.when(head.finish.differs(0)):
                code.call(head.finish, work.address)


def _record_table(code: Code, records: Sequence[Words], declared: Mapping[Routine, ir.Function]) -> Value:
    """Adds the records to the module, and returns the address of a table that points to each of them."""
    pointers = []
    for record, repeats in itertools.groupby(records):
        words = [declared[word].ptrtoint(I64) if isinstance(word, Routine) else I64(int(word)) for word in record]
        pointers += [_table(code, words).ir] * len(list(repeats))
    return _table(code, pointers)


def _table(code: Code, words: Sequence[ir.Constant], is_constant: bool = True) -> Value:
    """Adds an array of 64-bit words to the module, and returns its address."""
    kind = ir.ArrayType(I64, len(words))
    table = ir.GlobalVariable(code.module, kind, code.module.get_unique_name("table.of.words"))
    table.initializer, table.linkage, table.global_constant = ir.Constant(kind, list(words)), "private", is_constant
    return Value(code, table.ptrtoint(I64))
