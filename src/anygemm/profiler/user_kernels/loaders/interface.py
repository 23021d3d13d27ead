"""What the loaders share: their result, the values of a kernel's parameters, and the wording of a compiler's error."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.signatures import PADDING, Parameter
from anygemm.runtimes.runtime import Address
from anygemm.support import c_source
from anygemm.support.errors import UnsupportedError

Addresses = Mapping[str, Address]  # of "a", "b" and "c"


class BoundKernel(NamedTuple):
    launch: Callable[[], Any]  # queues the kernel once
    store: Callable[[Any], None] | None = None  # copies what `launch` returns to C, if the kernel does not write there


LoadedKernel = Callable[[Case, Addresses], BoundKernel]


class CompileError(ValueError):
    """A user's file does not compile. The message's first line has the first error, and the compiler's log follows."""


def compile_error(kernel: UserKernel, log: str, place: str | None = None) -> CompileError:
    """Returns an error that quotes the user's line. `place` is what the log calls the file, if not by its name."""
    position = rf"{re.escape(place or kernel.path.name)}[:(](\d+)(?::\d+|\))?:?"
    lines = log.strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()]
    placed = [line for line in errors if re.search(position, line)] + [line for line in errors if "error:" in line]
    first = [*placed, *lines[-1:], "it does not compile"][0]  # a driver's refusal ends with its cause
    found = re.search(position, first) or re.search(position, log)
    message = re.sub(rf"\S*{position}|(?i:.*?\berror:)", "", first).strip() if found else first.strip()
    return CompileError(f"{at_line(kernel, int(found[1]) if found else 0, message)}\n{log}")


def at_line(kernel: UserKernel, number: int, message: str) -> str:
    """Returns a message that quotes the user's line, if the file has a line of that number."""
    if 1 <= number <= len(lines := kernel.text.split("\n")):
        return f"{kernel.path.name}, line {number}: {message}, in `{lines[number - 1].strip()}`"
    return f"{kernel.path.name}: {message}"


def numbers_of(case: Case) -> dict[str, float]:
    """Returns the value for each role that is not a matrix."""
    numbers = {"m": case.m, "n": case.n, "k": case.k, "alpha": case.alpha, "beta": case.beta, PADDING: 0}
    for role, array, operand in (("lda", "a", case.a), ("ldb", "b", case.b), ("ldc", "out", case.c)):
        numbers[role] = case.arrays[array].strides[operand.layout == "col"] // operand.dtype.itemsize
    return numbers


def number_for(parameter: Parameter, case: Case) -> np.generic:
    """Returns a parameter's value, in the type that the kernel declares."""
    assert parameter.dtype is not None
    value = numbers_of(case)[parameter.role]
    limits = np.iinfo(parameter.dtype) if parameter.dtype.kind in "iu" else None
    if limits and not (value == int(value) and limits.min <= value <= limits.max):
        raise UnsupportedError(f"its {parameter.name}, of type {parameter.dtype}, cannot hold {value}")
    return parameter.dtype.type(value)


def instantiated(kernel: UserKernel) -> str:
    """Returns the entry point's name, with the arguments of its template if it is one."""
    signature, values = kernel.signature, {**kernel.constants, **dict(kernel.defines)}
    assert signature
    arguments = []
    for name, declaration in zip(signature.template_names, signature.template, strict=True):
        if not (value := str(values.get(name, declaration.partition("=")[2])).strip()):
            raise ValueError(f"{kernel.file}: its template needs {name}; give it as --define={name}:VALUE")
        arguments.append(value)
    return signature.entry + f"<{', '.join(arguments)}>" * bool(arguments)


def namespaces_opened(kernel: UserKernel) -> str:
    """Returns C++ that follows the user's, after which the entry point needs no qualified name."""
    names = dict.fromkeys(re.findall(r"\bnamespace\s+([\w:]+)\s*\{", c_source.bare(kernel.text)))
    return "".join(f"using namespace {name};\n" for name in names)
