"""An `ExportedProduct` is a planned case, as a flat list of launches on named arrays and one workspace."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from anygemm import __version__
from anygemm.core.views import View
from anygemm.export.targets import DescribedRuntime
from anygemm.generators.family import Device
from anygemm.planning.steps import Compute, Loop, Step
from anygemm.profiler.cases import Case
from anygemm.profiler.plans import CasePlan
from anygemm.runtimes.runtime import Region
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import round_up

WORKSPACE = "workspace"
_MOST_LAUNCHES = 1024
_WORKSPACE_ALIGNMENT = 256  # of each buffer within the workspace
_C_TYPES = {dtypes.FLOAT32: "float", dtypes.FLOAT64: "double", dtypes.BOOL: "uint8_t"}


class ExportedArray(NamedTuple):
    """One of the exported function's arrays."""

    name: str
    view: View  # for quantised weights, that of their bytes
    description: str

    @property
    def byte_count(self) -> int:
        return self.view.span[1]

    @property
    def c_type(self) -> str:
        """The C type of an element, or of half a complex one. A float that C lacks is an integer of the same size."""
        part = dtypes.part_of(self.view.dtype)
        return _C_TYPES.get(part) or f"{'' if part.kind == 'i' else 'u'}int{8 * part.itemsize}_t"

    @property
    def c_parameter(self) -> str:
        return f"{'' if self.name == 'out' else 'const '}{self.c_type}* {self.name}"


class ExportedLaunch(NamedTuple):
    launch: Any
    addresses: list[Region]  # for each slot, an array's name or WORKSPACE, and an offset into that


class ExportedProduct:
    """The constructor raises ValueError if the case cannot be exported for the device."""

    def __init__(self, case: Case, device: Device, name: str, kernel: str | None = None) -> None:
        self.case, self.device, self.name = case, device, name
        plan = CasePlan(case, DescribedRuntime(device), kernel)
        self.kernel, self.scalars = plan.kernel, plan.scalars
        self.arrays = [_array(case, name) for name in ("a", "b", "c", "bias", "out") if name in case.arrays]
        self.buffer_sizes = [round_up(size, _WORKSPACE_ALIGNMENT) for size in plan.program.workspace.sizes]
        *self.buffer_starts, self.workspace_bytes = itertools.accumulate(self.buffer_sizes, initial=0)
        addresses = [Region(name, 0) for name in plan.array_names]
        addresses += [Region(WORKSPACE, start) for start in self.buffer_starts]
        self.launches = list(itertools.islice(_unrolled(plan.program.steps, addresses), _MOST_LAUNCHES + 1))
        if len(self.launches) > _MOST_LAUNCHES:
            raise UnsupportedError(f"its plan has over {_MOST_LAUNCHES} launches; export a part of it, and call that")

    @property
    def heading(self) -> list[str]:
        """The lines of the comment that opens the file which declares the product."""
        case = self.case
        terms = [f"{case.alpha} * " * (case.alpha != 1) + "a @ b", f"{case.beta} * c" * bool(case.beta)]
        formula = " + ".join(filter(None, [*terms, "bias" * case.bias]))
        return [
            f"out = {case.activation}({formula})" if case.activation else f"out = {formula}",
            "",
            *(f"  {array.name:<5} {array.description}" for array in self.arrays),
            "",
            f"`anygemm export` generated this, in version {__version__}, for {self.device.name}.",
            f"  options: {case.options}",
            f"  kernel:  {self.kernel}",
        ]


def _array(case: Case, name: str) -> ExportedArray:
    if name == "b" and case.b.weights:
        format, group = case.b.quantised_as
        description = f'the packed bytes of {case.n} x {case.k} weights in "{format}", in groups of {group}'
        return ExportedArray(name, case.arrays["codes"], description)
    view = case.arrays[name]
    steps = ", ".join(str(stride // view.dtype.itemsize) for stride in view.strides)
    return ExportedArray(name, view, f"{' x '.join(map(str, view.shape))} {view.dtype}, with strides of {steps}")


def _unrolled(steps: Iterable[Step], addresses: list[Region]) -> Iterator[ExportedLaunch]:
    for step in steps:
        if isinstance(step, Loop):
            turns = step.turns(addresses) if step.general_steps is None else [(step.general_steps, addresses)]
            for body, moved in turns:
                yield from _unrolled(body, moved)
        else:
            assert isinstance(step, Compute)  # the arrays lie on the device that multiplies, so nothing is transferred
            if getattr(step.launch, "is_triton", False):
                raise UnsupportedError("a Triton kernel needs Python; choose another kernel")
            yield ExportedLaunch(step.launch, addresses)
