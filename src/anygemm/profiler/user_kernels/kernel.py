"""A `UserKernel` is a user's file with one value for each of its settings. Nothing here compiles or runs it."""

import ast
import contextlib
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from anygemm.profiler.cases import SHORT_TYPES, Case, EinsumCase
from anygemm.profiler.user_kernels.python_source import imported_names
from anygemm.profiler.user_kernels.signatures import MATRICES, SIZES, KernelSignature, signature_of
from anygemm.support import c_source
from anygemm.support.arithmetic import Operators, evaluate
from anygemm.support.errors import UnsupportedError
from anygemm.support.preprocessor import active_lines, evaluate_c
from anygemm.support.sizes import ceil_div

GPU_LANGUAGES = ("cuda", "opencl", "webgpu")  # each is named as its kind of device is
_LANGUAGES = {".cu": "cuda", ".cl": "opencl", ".wgsl": "webgpu", ".c": "c", ".cpp": "c++", ".cc": "c++"}
_LANGUAGES |= {".so": "library", ".dll": "library", ".dylib": "library", ".py": "python"}
_FILE = re.compile(rf"(.+(?i:{'|'.join(map(re.escape, _LANGUAGES))}))(?::(\w+))?")
_LARGEST_SOURCE = 1 << 20
_MOST_SETTINGS = 1000
_DEFAULT_BLOCK = "16,16"
_ARITHMETIC: Operators = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: ceil_div}
_DECLARATION = re.compile(r"^[ \t]*#[ \t]*define[ \t].*|\b(?:const|constexpr|override)\b[^;(){}<>]*=[^;{}\n]*", re.M)
_MACRO = re.compile(r"[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(.*\S)")
_INITIALISER = re.compile(r"(\w+)\s*(?::\s*\w+\s*)?=\s*((?:[^,()]|\([^()]*\))+)")
# A comment that starts with the word anygemm, unless it shows a command. The group is the rest of its line.
_OPTIONS_COMMENT = re.compile(
    r"(?:(?://|/\*|#|^[ \t]*\*)[/*! \t]*|^[ \t]*(?=anygemm:))anygemm(?![\w.']|[ \t]+(?:check|bench|ladder)\b)"
    r"(.*?)(?:\*+/|$)",
    re.MULTILINE | re.IGNORECASE,
)


class LaunchOptions(NamedTuple):
    """The values of --block, --grid and --define, as they are typed."""

    block: str | None = None
    grid: str | None = None
    defines: Sequence[str] = ()


@dataclass(frozen=True)
class UserKernel:
    file: str  # as it is typed, with any :NAME
    path: Path
    entry: str | None
    text: str  # the file's content, or nothing for a library
    block: str | None = None
    grid: str | None = None
    defines: tuple[tuple[str, str], ...] = ()

    @property
    def language(self) -> str:
        return _LANGUAGES[self.path.suffix.lower()]

    @property
    def setting(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.defines)

    @property
    def name(self) -> str:
        return f"{self.file} {self.setting}".rstrip()

    @functools.cached_property
    def _active_text(self) -> str:
        """The text without the branches of #if that are off. A header of the user's own may define any macro."""
        return active_lines(self.text, dict(self.defines), is_whole=not re.search(r'#\s*include\s*"', self.text))

    @functools.cached_property
    def signature(self) -> KernelSignature | None:
        """The entry point and its parameters, or None for a library or Python, whose arguments are fixed."""
        if self.language in ("library", "python"):
            return None
        return signature_of(self._active_text, self.language, self.entry, dict(self.defines))

    @functools.cached_property
    def source(self) -> str:
        """The text with the defines applied, and with every line at its own number.

        A define replaces the value of the constant that the file declares under its name, if there is one.
        """
        templated = self.signature.template_names if self.signature else ()
        text, values = self.text, {name: value for name, value in self.defines if name not in templated}
        declared = [found for found in _constants_in(text) if found[1] in values]
        for found in reversed(declared):
            value = values[found[1]]
            is_unsigned = self.language == "webgpu" and re.fullmatch(r"\d\w*u\s*", found[2]) and value.isdecimal()
            text = text[: found.start(2)] + value + "u" * bool(is_unsigned) + text[found.end(2) :]
        added = [(name, value) for name, value in values.items() if all(found[1] != name for found in declared)]
        if self.language == "webgpu":
            return text + "".join(f"\nconst {name} = {value};" for name, value in added)
        label = re.sub(r'["\\\n]', "_", self.path.name)
        return "".join(f"#define {name} {value}\n" for name, value in added) + f'#line 1 "{label}"\n{text}\n'

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        """The whole numbers that the file or the defines name."""
        defines, numbers = dict(self.defines), dict[str, int]()
        declared = [(found[1], defines.get(found[1], found[2])) for found in _constants_in(self._active_text)]
        for name, value in (*self.defines, *declared, *declared):  # twice, as one may use another that follows it
            with contextlib.suppress(ValueError):
                numbers[name] = evaluate_c(value, numbers)
        return numbers

    @property
    def _fixed_sizes(self) -> list[str]:
        """The names among M, N and K that are constants of the file or of a template, and not parameters."""
        taken = self.signature.roles if self.signature else SIZES
        fixed = {*self.constants, *(self.signature.template_names if self.signature else ())}
        return [name for name in "MNK" if name in fixed and name.lower() not in taken]

    def for_sizes(self, case: Case) -> "UserKernel":
        """Returns the kernel to compile for a case, which differs from this one only if the file fixes a size."""
        sizes = {name: str(getattr(case, name.lower())) for name in self._fixed_sizes}
        return replace(self, defines=tuple((dict(self.defines) | sizes).items())) if sizes else self

    def takes(self, role: str) -> bool:
        """Whether the kernel can be told a size, a factor or a leading dimension."""
        if not self.signature:
            return role in SIZES or self.language == "library" or role in ("lda", "ldb")
        return role in self.signature.roles or role in map(str.lower, self._fixed_sizes)

    @property
    def takes_only_squares(self) -> bool:
        return not self.takes("k") or sum(map(self.takes, SIZES)) == 1

    def imports(self, *modules: str) -> bool:
        """Whether the file is Python, and imports any of the modules or a part of one."""
        names = imported_names(self.text) if self.language == "python" else ()
        return any(f"{name}.".startswith(f"{module}.") for name in names for module in modules)

    @property
    def default_device(self) -> str:
        if self.imports("triton", "numba.cuda"):
            return "cuda"
        return self.language if self.language in GPU_LANGUAGES else "cpu"

    def require_device(self, kind: str) -> None:
        kinds = ("cpu", "cuda") if self.language == "python" else (self.default_device,)
        if kind not in kinds:
            raise ValueError(f"{self.file} runs on {' or '.join(kinds)}, not on {kind}; change --device")

    def require_case(self, case: Case) -> None:
        """Raises UnsupportedError if the kernel cannot be asked for the case."""
        extras = case.batch > 1 or case.bias or case.activation or case.symmetric or case.b.weights
        if isinstance(case, EinsumCase) or extras or case.a.step > 1 or case.b.step > 1:
            raise UnsupportedError("a user's kernel computes alpha * A @ B + beta * C for one matrix, and no more")
        needs = {"alpha": case.alpha != 1, "beta": case.beta != 0, "lda": case.a.ld, "ldb": case.b.ld, "ldc": case.c.ld}
        if lacking := [role for role, is_needed in needs.items() if is_needed and not self.takes(role)]:
            raise UnsupportedError(f"it has no parameter {lacking[0]}")
        if self.takes_only_squares and not case.m == case.n == case.k:
            raise UnsupportedError("it is not told all of M, N and K, so it takes only squares")
        types = {role: getattr(case, role).dtype for role in MATRICES}
        if self.language == "library" and {*map(str, types.values())} not in ({"float32"}, {"float64"}):
            raise UnsupportedError("a library's function takes f32, or f64 as cblas_dgemm does")
        for name, role, dtype in self.signature.parameters if self.signature else ():
            if role in MATRICES and dtype is not None and dtype != types[role]:
                short = next(short for short, each in SHORT_TYPES.items() if each == dtype)
                raise UnsupportedError(f"its {name} holds {dtype}, not {types[role]}; pass --{role.upper()}={short}")

    @property
    def launch_texts(self) -> tuple[str, str]:
        """The block and the grid. By default there is a thread for each result, with x along a row."""
        block = (self.signature and self.signature.block) or self.block or _DEFAULT_BLOCK
        x, y, *_ = (each if each.isalnum() else f"({each})" for each in (*c_source.split_list(block), "1", "1"))
        return _tightened(block), self.grid or f"N/{x},M/{y}"

    @property
    def launch_words(self) -> list[str]:
        """The options --block and --grid as they apply, or nothing for a kernel that is not launched on a GPU."""
        block, grid = self.launch_texts
        return [f"--block={block}", f"--grid={grid}"] if self.language in GPU_LANGUAGES else []

    def launch_sizes(self, case: Case) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Returns the threads of a block and the blocks of the grid, along each of three axes."""
        sizes = {name: getattr(case, name) for name in SIZES}
        names = sizes | self.constants | {name.upper(): size for name, size in sizes.items()}
        block, grid = self.launch_texts
        # WGSL's own workgroup size matters only to a default grid.
        return _axes("block", "1" if self.language == "webgpu" else block, names), _axes("grid", grid, names)


def _constants_in(text: str) -> Iterator[re.Match[str]]:
    """Yields a match for each macro and constant that C or WGSL defines. Its groups are the name and the value."""
    code = c_source.bare(text)
    for declaration in _DECLARATION.finditer(code):
        if "#" in declaration[0]:
            yield from filter(None, [_MACRO.match(code, *declaration.span())])
        else:
            yield from _INITIALISER.finditer(code, *declaration.span())


def _tightened(text: str) -> str:
    """Removes the spaces around punctuation. Those between two words stay, so that "8 16" is not read as 816."""
    return re.sub(r"\s*([^\w\s.])\s*", r"\1", text.strip())


def _axes(option: str, text: str, names: dict[str, int]) -> tuple[int, int, int]:
    try:
        values = [evaluate(entry, names, _ARITHMETIC) for entry in text.removesuffix(",").split(",")]
    except ValueError as error:
        raise ValueError(f"--{option}: {error}") from None
    if len(values) > 3 or not all(1 <= value < 2**31 for value in values):
        raise ValueError(f"--{option}: {text!r} gives {values}, and must give one to three positive numbers")
    x, y, z, *_ = *values, 1, 1
    return x, y, z


def is_file_name(pattern: str) -> bool:
    """Whether what is typed after --kernels names a user's file, rather than one of anygemm's kernels."""
    return bool(_FILE.fullmatch(pattern))


def user_kernels(file: str, options: LaunchOptions) -> list[UserKernel]:
    """Reads FILE or FILE:NAME, and returns a kernel for each combination of the defines that it mentions.

    Raises ValueError or OSError if the file, its parameters or the options are unusable.
    """
    if not (parts := _FILE.fullmatch(file)):
        raise ValueError(
            f"{file!r} is not a kernel's file, whose name ends in one of {' '.join(_LANGUAGES)}; build Rust or another "
            "language as a shared library first"
        )
    kernel = UserKernel(file, Path(parts[1]).expanduser().absolute(), parts[2], "")
    try:
        kernels = _with_settings(replace(kernel, text=_text_of(kernel)), options)
        for each in kernels:
            if each.signature and not any(map(each.takes, SIZES)):
                raise ValueError("it has no parameter or constant named M, N or K")
            if each.language in GPU_LANGUAGES:
                each.launch_sizes(Case.of(1024, 1024, 1024))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return kernels


def _text_of(kernel: UserKernel) -> str:
    if not kernel.path.is_file():
        raise ValueError("there is no such file")
    if kernel.language in ("library", "python") and not kernel.entry:
        raise ValueError(f"name its function too, as in {kernel.file}:NAME")
    if kernel.language == "library":
        return ""
    if kernel.path.stat().st_size > _LARGEST_SOURCE:
        raise ValueError(f"it is larger than {_LARGEST_SOURCE} bytes")
    if "\0" in (text := kernel.path.read_text("utf-8-sig", errors="replace")):
        raise ValueError("it is not UTF-8 text")
    return text


def _with_settings(kernel: UserKernel, typed: LaunchOptions) -> list[UserKernel]:
    """Applies the options of the file's comments, and then those that were typed."""
    noted = _options_in(kernel.text)
    kernel = replace(kernel, block=typed.block or noted.block, grid=typed.grid or noted.grid)
    mentioned = set(re.findall(r"\w+", f"{kernel.text} {kernel.block} {kernel.grid}"))
    defines = parse_defines(noted.defines) | parse_defines(typed.defines)
    defines = {name: values for name, values in defines.items() if name in mentioned}
    if (count := math.prod(map(len, defines.values()))) > _MOST_SETTINGS:
        raise ValueError(f"--define gives {count} settings, and the limit is {_MOST_SETTINGS}")
    combinations = itertools.product(*defines.values())
    return [replace(kernel, defines=tuple(zip(defines, values, strict=True))) for values in combinations]


def _options_in(text: str) -> LaunchOptions:
    comments = []
    for found in _OPTIONS_COMMENT.finditer(text):
        if options := re.fullmatch(r":\s*(--.*)", found[1].strip()):
            comments.append(options[1])
        elif re.search("block|grid|define", found[1], re.IGNORECASE):
            raise ValueError(f"its comment `{found[0].strip()}` must have the form `anygemm: --block=X,Y --grid=X,Y`")
    values: dict[str, list[str]] = {"block": [], "grid": [], "define": []}
    for option in filter(None, re.split(r"(?:^|\s+)--", " ".join(comments))):
        name, _, value = re.sub(r"[=\s]+", "=", option, count=1).partition("=")
        if name.lower() not in values or not value:
            raise ValueError(f"its comment has --{option}, and may hold only --block=, --grid= and --define=")
        values[name.lower()].append(value.strip("\"'"))
    return LaunchOptions([None, *values["block"]][-1], [None, *values["grid"]][-1], values["define"])


def parse_defines(texts: Sequence[str]) -> dict[str, list[str]]:
    """Parses lists such as `TILE:8,16,ROWS:1,2`, and returns the values of each name."""
    defines: dict[str, list[str]] = {}
    for text in texts:
        name = None
        for item in _tightened(text).split(","):
            parts = re.fullmatch(r"(?:([A-Za-z_][A-Za-z0-9_]*)[:=])?(-?[A-Za-z0-9_.]+)", item)
            if not parts or not (name := parts[1] or name):
                raise ValueError(f"--define: write NAME:VALUE,VALUE with numbers or words as values, not {text!r}")
            defines[name] = list(dict.fromkeys([*defines.get(name, []), parts[2]]))
    return defines
