"""The command `anygemm multiply`, which multiplies two memory-mapped .npy files in blocks."""

import math
import re
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygemm.call.operation import Call
from anygemm.call.plan import CallPlan
from anygemm.cli import npy_files, options
from anygemm.cli.terminal import progress_bar, say
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.frameworks.numpy import address_of
from anygemm.ops.matmul.operation import Matmul
from anygemm.support import dtypes

_NOT_IN_NPY = (dtypes.BFLOAT16, *dtypes.FLOAT8S)  # the types that the .npy format has no name for


def parse_bytes(text: str) -> int:
    """Parses a size such as "1.5GB". KB, MB, GB and TB are powers of 1000; KiB, a bare K and so on are of 1024."""
    parts = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if not parts:
        raise ValueError(f"{text!r} is not a size such as 512MiB, 1.5GB or 1048576")
    base = 1000 if parts[3] == "b" else 1024
    return int(Fraction(parts[1]) * base ** " kmgt".index(parts[2] or " "))


def multiply(
    a: Annotated[Path, Argument(metavar="A.npy", show_default=False)],
    b: Annotated[Path, Argument(metavar="B.npy", show_default=False)],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .npy file to write. It may be one of the inputs.")
    ],
    dtype: Annotated[
        str | None,
        Option("--dtype", metavar="TYPE", help="The result's type, such as int32. The default is the operands'."),
    ] = None,
    device: options.DeviceName = "cpu",
    memory: Annotated[
        str, Option("--memory", metavar="SIZE", help="The most that blocks may take on the device, such as 256MiB.")
    ] = "1GiB",
) -> None:
    """Multiply two .npy files of any size, in bounded memory."""
    with options.blaming("memory"):
        budget = parse_bytes(memory)
    if dtype is not None:
        with options.blaming("dtype"):
            dtype = options.choice(dtype, list(dtypes.BY_NAME))
    began = time.perf_counter()
    with progress_bar("multiplying", 1) as (bar, task):
        try:
            result = _multiply_files(
                a, b, output, Options(dtype=dtype, device=device, memory=budget), lambda share: bar.advance(task, share)
            )
        except TypeError as error:  # types that do not go together are bad input like any other
            raise ValueError(error) from None
    say(f"wrote {result.dtype}{list(result.shape)} to {output} in {time.perf_counter() - began:.1f} s")


def _multiply_files(a: Path, b: Path, output: Path, chosen: Options, report: Callable[[float], None]) -> View:
    """Writes `a @ b` to `output`, which is replaced whole or not at all, and returns the result's `View`.

    After each block, `report` is called with that block's fraction of the whole work.
    """
    call, lhs, rhs = Call(Matmul(), chosen.checked()), npy_files.map_array(a), npy_files.map_array(b)
    result = CallPlan(call, (lhs, rhs, None)).product.result
    if result.dtype in _NOT_IN_NPY:
        raise ValueError(f"a .npy file cannot hold {result.dtype}; choose another type")
    work = max(math.prod(result.shape) * lhs.shape[-1], 1)
    with npy_files.new_array(output, result) as (out, write_behind):

        def progress(done: int, frontier: int) -> None:
            report(done / work)
            write_behind(frontier - address_of(out))

        arrays = lhs, rhs, out
        plan = CallPlan(call, arrays, progress=progress)
        plan.run(arrays, [address_of(array) for array in arrays], ())
        del arrays, lhs, rhs  # the output may be one of the inputs, and Windows cannot replace a mapped file
    return result
