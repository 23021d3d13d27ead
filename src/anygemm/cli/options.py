"""This module declares the options that several subcommands share, and turns their values into the profiler's objects.

A parameter named `typed` holds a subcommand's arguments as the user typed them, keyed by parameter name.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option

from anygemm.core.problem import Precision
from anygemm.generators.family import Device
from anygemm.profiler import sweep
from anygemm.profiler.cases import ACTIVATIONS, Case, OperandFormat
from anygemm.profiler.clock import Schedule
from anygemm.profiler.measure import Bench
from anygemm.profiler.selection import Selection, select
from anygemm.profiler.shapes import read_shapes
from anygemm.profiler.suites import SUITES, Suite
from anygemm.profiler.user_kernels.kernel import (
    GPU_LANGUAGES,
    LaunchOptions,
    UserKernel,
    is_file_name,
    parse_defines,
    user_kernels,
)

_OPERAND = "TYPE[:LAYOUT],..."
_OPERAND_HELP = "A's type and layout, such as f16, s8:col or bf16:* for both. :ld=N, :step=N or :shared may follow."

DeviceName = Annotated[
    str, Option("--device", metavar="NAME", help="cpu, cuda, opencl or webgpu, with an optional :N.")
]
KernelsDevice = Annotated[
    str | None,
    Option(
        "--device",
        metavar="NAME",
        help="cpu, cuda, opencl or webgpu, with an optional :N.  [default: that of a kernel's file, or cpu]",
    ),
]
Block = Annotated[
    str | None, Option("--block", metavar="X[,Y[,Z]]", help="The threads in a block of your kernel.  [default: 16,16]")
]
Grid = Annotated[
    str | None,
    Option("--grid", metavar="X[,Y[,Z]]", help="Its blocks, such as N/16,M/16, where / rounds up.  [default: N/X,M/Y]"),
]
Defines = Annotated[
    list[str] | None,
    Option("--define", metavar="NAME:VALUE,...", help="Try these values for a constant of your kernel."),
]
M = Annotated[str | None, Option("--m", metavar="SIZES", help="Rows of A: 512, 128:1024:128, 16:4096:*2, or a list.")]
N = Annotated[str | None, Option("--n", metavar="SIZES", help="Columns of B.")]
K = Annotated[str | None, Option("--k", metavar="SIZES", help="Columns of A, and rows of B.")]
Batch = Annotated[
    str | None, Option("--batch_count", "--batch", metavar="SIZES", help="The number of products in a batch.")
]
A = Annotated[str | None, Option("--A", metavar=_OPERAND, help=_OPERAND_HELP)]
B = Annotated[
    str | None,
    Option("--B", metavar=_OPERAND, help="B's type and layout, as for A, or int4, nf4 or q8 with :group=N."),
]
C = Annotated[str | None, Option("--C", "--D", metavar=_OPERAND, help="The result's type and layout.")]
Alpha = Annotated[str | None, Option("--alpha", metavar="NUMBERS", help="Scales A @ B.  [default: 1]")]
Beta = Annotated[str | None, Option("--beta", metavar="NUMBERS", help="Scales C.  [default: 0]")]
Bias = Annotated[bool, Option("--bias", help="Add a bias to each row.")]
Symmetric = Annotated[bool, Option("--symmetric", help="B is A itself, transposed, so N is M.")]
Activations = Annotated[str | None, Option("--activation", metavar="NAMES", help=f"{', '.join(ACTIVATIONS)} or none.")]
Precisions = Annotated[
    str | None,
    Option("--precision", metavar="NAMES", help="ieee; split or tf32 for float32; int8 or fp8 for quantised weights."),
]
EinsumSpec = Annotated[
    str | None, Option("--einsum", metavar="SUBSCRIPTS", help="Run an einsum, such as 'ikac,kbcj->ijab'.")
]
Sizes = Annotated[
    str | None,
    Option("--sizes", metavar="[INDICES=]N,...", help="The indices' sizes, such as 54,ijk=18.  [default: 32]"),
]
Shapes = Annotated[Path | None, Option("--shapes", metavar="FILE", help="A CSV file with the columns m, n and k.")]
SuiteName = Annotated[str | None, Option("--suite", metavar="NAME", help=f"A set of products: {', '.join(SUITES)}.")]
Peers = Annotated[
    str | None,
    Option(
        "--peers", metavar="NAMES", help="Libraries to compare with: numpy, pytorch, tblis, cublaslt, clblast or none."
    ),
]
Kernel = Annotated[str | None, Option("--kernel", "--kernels", metavar="GLOB", help="Choose among these kernels only.")]
ShowKernels = Annotated[bool, Option("--show-kernels", help="Print each kernel's full name, with its parameters.")]
Duration = Annotated[
    float | None,
    Option("--profiling-duration", metavar="MS", help="Time each kernel this long. Some seconds give sustained speed."),
]
Threads = Annotated[int | None, Option("--threads", metavar="N", min=1, help="CPU threads, for the peers too.")]
Output = Annotated[Path | None, Option("--output", metavar="FILE", help="Write the rows, as .csv or .jsonl.")]
Append = Annotated[bool, Option("--append", help="Add to the output file.")]
Tags = Annotated[str | None, Option("--tags", metavar="COLUMN:VALUE,...", help="Columns to add to the output file.")]


@contextlib.contextmanager
def blaming(option: str) -> Iterator[None]:
    """Prefixes the option's name to the message of any ValueError that is raised inside the context."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"--{option}: {error}") from None


def choice(value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        raise ValueError(f"unknown value {value!r}; choose from {', '.join(choices)}")
    return value.lower()


def _activations(text: str) -> list[str | None]:
    names = [choice(name, [*ACTIVATIONS, "none"]) for name in sweep.items(text)]
    return [None if name == "none" else name for name in names]


_PARSERS: dict[str, Callable[[str], Sequence[Any]]] = {
    **dict.fromkeys(("A", "B"), sweep.parse_operands),
    "C": sweep.parse_results,
    "precision": lambda text: [choice(name, get_args(Precision)) for name in sweep.items(text)],
    **dict.fromkeys(("m", "n", "k", "batch"), sweep.parse_sizes),
    **dict.fromkeys(("alpha", "beta"), sweep.parse_scalars),
    "activation": _activations,
}


def suite_of(device: Device, name: str | None, shapes: Path | None = None, seed: int = 0) -> Suite | None:
    """Returns the suite that --suite names or that --shapes lists, or None if neither is given."""
    if name is not None and shapes:
        raise ValueError("give --suite or --shapes, not both")
    if name is not None:
        with blaming("suite"):
            return SUITES[choice(name, list(SUITES))](device, seed)
    return Suite(read_shapes(shapes)) if shapes else None


def _einsum_suite(typed: dict[str, Any], suite: Suite | None) -> Suite | None:
    """Returns a suite of just the einsum if --einsum is given, and otherwise `suite`."""
    if typed.get("einsum") is None:
        if typed.get("sizes") is not None:
            raise ValueError("--sizes are those of an einsum's indices; give --einsum too")
        return suite
    if suite:
        raise ValueError("--einsum takes no --shapes or --suite")
    with blaming("einsum"):
        return Suite([sweep.einsum_shape(typed["einsum"], "32" if typed["sizes"] is None else typed["sizes"])])


def sweep_of(typed: dict[str, Any], suite: Suite | None = None, size: int = 1024) -> sweep.Sweep:
    """Returns the sweep that a subcommand's arguments describe. Without a suite, M, N and K default to `size`."""
    suite = _einsum_suite(typed, suite)
    options: dict[str, Sequence[Any]] = {}
    for option, parse in _PARSERS.items():
        if (text := typed.get(option.lower())) is not None:
            with blaming(option):
                options[option.lower()] = parse(text)
        elif option in ("m", "n", "k") and not suite:
            options[option] = [size]
    options |= {flag: [True] for flag in ("bias", "symmetric") if typed.get(flag)}
    if "symmetric" in options and (suite or typed.get("n") is not None or "b" in options):
        raise ValueError("--symmetric makes B from A, so it takes no --n, --B, --einsum, --shapes or --suite")
    if not suite:
        return sweep.Sweep(options=options)
    for name in options:
        if all(name in shape for shape in suite.shapes):
            raise ValueError(f"--{name} would be ignored, as every shape has its own {name}")
    if "a" not in options and "b" not in options:
        options["a"] = [OperandFormat(suite.type)]
    return sweep.Sweep(suite.shapes, options)


def single_case(typed: dict[str, Any], size: int = 1024) -> Case:
    cases = sweep_of(typed, size=size)
    if (count := cases.count()) > 1:
        raise ValueError(f"this command takes one problem, and the options describe {count}")
    return next(iter(cases))


def launch_options(typed: dict[str, Any]) -> LaunchOptions:
    return LaunchOptions(typed["block"], typed["grid"], typed["define"] or ())


def using_every_define(kernels: list[UserKernel], typed: dict[str, Any]) -> list[UserKernel]:
    """Returns the users' kernels. Raises ValueError if --block, --grid or a --define applies to none of them."""
    for option in ("block", "grid"):
        if typed[option] is not None and not any(kernel.language in GPU_LANGUAGES for kernel in kernels):
            raise ValueError(f"--{option} is for a .cu, .cl or .wgsl file of your own")
    for name in parse_defines(typed["define"] or ()):
        if not any(name in dict(kernel.defines) for kernel in kernels):
            raise ValueError(f"--define: no file of yours mentions {name}")
    return kernels


def device_of(typed: dict[str, Any]) -> str:
    """Returns the device that --device names, or else that of the first file in --kernels, or else the CPU."""
    files = [item for item in sweep.items(typed["kernels"] or "") if is_file_name(item)]
    return typed["device"] or (user_kernels(files[0], launch_options(typed))[0].default_device if files else "cpu")


def selections_of(
    typed: dict[str, Any], device: Device, patterns: Sequence[str], ignored: Sequence[str] = ()
) -> list[Selection]:
    selections = select(device, patterns, ignored, launch_options(typed))
    using_every_define([each.user_kernel for each in selections if each.user_kernel], typed)
    return selections


def schedule_of(
    duration: float | None, iterations: int | None = None, warmup: int = 0, back_to_back: bool = False
) -> Schedule:
    """Makes a schedule from the options. `duration` is in milliseconds, and 0 or None means the default."""
    if duration is not None and not 0 <= duration <= 3_600_000:
        raise ValueError(f"--profiling-duration: {duration} is not from 0 to 3600000 ms")
    return Schedule(duration / 1000 if duration else None, iterations, warmup, back_to_back=back_to_back)


def limit_threads(threads: int | None) -> None:
    """Sets anygemm's CPU thread count. This must be called before the CPU runtime starts."""
    if threads:
        os.environ["ANYGEMM_NUM_THREADS"] = str(threads)


def bench_of(device: str, peers: str | None, **settings: Any) -> Bench:
    names = None if peers is None else [name for name in sweep.items(peers.lower()) if name != "none"]
    bench = Bench.on(device, names, **settings)
    if "OPENBLAS_CORETYPE" in os.environ and any(name == "numpy" for name, _ in bench.rivals):
        warnings.warn("OPENBLAS_CORETYPE is set, which may slow NumPy down and flatter anygemm", stacklevel=2)
    return bench
