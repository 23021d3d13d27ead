"""Finds a kernel's entry point in its source, and says what each of its parameters is to be given."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anygemm.support import c_source, dtypes
from anygemm.support.dtypes import DType

MATRICES, SIZES = ("a", "b", "c"), ("m", "n", "k")
ROLES = (*MATRICES, *SIZES, "alpha", "beta", "lda", "ldb", "ldc")
PADDING = "padding"  # the role of a field that only fills out a WGSL struct
_BINDABLE = "A, B, C, M, N, K, alpha, beta, lda, ldb and ldc"

_TYPE_WORDS = {
    "float32": "float, f32",
    "float64": "double",
    "float16": "half, __half, _Float16, f16",
    "bfloat16": "__nv_bfloat16, nv_bfloat16",
    "int8": "char, signed char, int8_t",
    "uint8": "uchar, unsigned char, uint8_t",
    "int16": "short, int16_t",
    "int32": "int, int32_t, i32",
    "uint32": "uint, unsigned, unsigned int, uint32_t, u32",
    "int64": "long, long int, long long, long long int, int64_t, ptrdiff_t",
    "uint64": "ulong, unsigned long, unsigned long long, uint64_t, size_t",
}
_TYPES = {word: np.dtype(name) for name, words in _TYPE_WORDS.items() for word in words.split(", ")}
_QUALIFIER = re.compile(r"\b(?:_*(?:const|constant|global|restrict|volatile|grid_constant)_*\b|std::)")
_ATTRIBUTE = re.compile(r"\b__(?:attribute|launch_bounds)__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_FUNCTION = re.compile(r"(?:\A|(?<=[;{}]))([^;{}()]*?[\w*&]\s*[\s*&])(\w+)\s*\(((?:[^;{}()]|\([^()]*\))*)\)[\s\w]*\{")
_MARKS = {"cuda": r"\b__global__\b", "opencl": r"\b(__)?kernel\b"}  # what makes a function a kernel
_BINDING = re.compile(r"((?:@\w+\s*\([^)]*\)\s*)+)var\s*<\s*(uniform|storage)([^>]*)>\s*(\w+)\s*:\s*([^;]+?)\s*;")


class Parameter(NamedTuple):
    name: str
    role: str  # one of ROLES, or PADDING
    dtype: DType | None  # its type, or that of a matrix's elements; None if the source's name for that is unknown


class BufferBinding(NamedTuple):
    """A buffer that a WGSL kernel declares."""

    group: int
    number: int
    kind: str  # "uniform", "storage" or "read-only-storage"
    parameters: tuple[Parameter, ...]  # one matrix, or the numbers of a struct


class KernelSignature(NamedTuple):
    entry: str
    parameters: tuple[Parameter, ...]
    template: tuple[str, ...] = ()  # the declarations of a C++ template's parameters
    bindings: tuple[BufferBinding, ...] = ()
    block: str | None = None  # the size of a workgroup, if the source fixes it

    @property
    def roles(self) -> set[str]:
        return {parameter.role for parameter in self.parameters}

    @property
    def template_names(self) -> list[str]:
        return [_words_of(each.partition("=")[0], each)[-1] for each in self.template]


def signature_of(source: str, language: str, entry: str | None, defines: dict[str, str]) -> KernelSignature:
    """Raises ValueError if the entry point is in doubt, or if one of its parameters cannot be bound."""
    code = c_source.bare(source)
    found = _wgsl(code, entry) if language == "webgpu" else _c_like(code, language, entry, defines)
    if missing := [role.upper() for role in MATRICES if role not in found.roles]:
        raise ValueError(f"{found.entry} has no parameter named {missing[0]}")
    return found


def _only(names: list[str], entry: str | None, likely: list[str]) -> str:
    """Returns the entry point: the one that the user named, or else the only likely one."""
    if entry in names:
        return str(entry)
    if entry is None and len(likely := list(dict.fromkeys(likely))) == 1:
        return likely[0]
    if not names:
        raise ValueError("no kernel is defined in it; does an #if need a --define?")
    choices = ", ".join(dict.fromkeys(names if entry else likely or names))
    raise ValueError(f"it has no kernel {entry}, only {choices}" if entry else f"write FILE:NAME for one of {choices}")


def _role_of(name: str) -> str:
    if name.lower() not in ROLES:
        raise ValueError(f"the parameter {name!r} cannot be bound; the names that can are {_BINDABLE}")
    return name.lower()


def _c_like(code: str, language: str, entry: str | None, defines: dict[str, str]) -> KernelSignature:
    aliases = dict(re.findall(r"(?:#\s*define\s+|\busing\s+)(\w+)[ \t=]+([\w \t]+)", code))
    aliases |= {name: meaning for meaning, name in re.findall(r"\btypedef\s+([\w\s]+?)\s+(\w+)\s*;", code)}
    aliases |= dict(re.findall(r"\b(?:typename|class)\s+(\w+)\s*=\s*([\w ]+)", code)) | defines
    plain = _ATTRIBUTE.sub(" ", re.sub(r"^[ \t]*#(?:.*\\\n)*.*", ";", code, flags=re.MULTILINE))
    functions = {
        name: (head, [each for each in c_source.split_list(parameters) if each != "void"])
        for head, name, parameters in _FUNCTION.findall(plain)
        if re.search(_MARKS.get(language, ""), head) and name not in ("if", "constexpr", "main")
    }
    likely = list(functions)
    if language not in _MARKS:  # a C file's kernel takes three arrays, and no other such function calls it
        likely = [name for name in likely if sum("*" in each or "[" in each for each in functions[name][1]) >= 3]
        bodies = "".join(
            piece for piece in c_source.top_level(plain) if "{" in piece and not re.search(r"\bmain\s*\(", piece)
        )
        likely = [name for name in likely if len(re.findall(rf"\b{name}\s*[(<]", bodies)) == 1] or likely
    head, declarations = functions[entry := _only(list(functions), entry, likely)]
    template = re.search(r"\btemplate\s*<(.*)>", head, re.DOTALL)
    required = re.search(rf"reqd_work_group_size\s*\(([^()]*)\)[^;{{}}]*\b{entry}\s*\(", code)
    return KernelSignature(
        entry,
        tuple(_c_parameter(each, aliases, language in _MARKS) for each in declarations),
        tuple(c_source.split_list(template[1])) if template else (),
        block=c_source.without_suffixes(required[1]) if required else None,
    )


def _words_of(text: str, declaration: str) -> list[str]:
    """Returns the words in part of a parameter's declaration, of which the last is its name."""
    if not (words := re.findall(r"\w+", text)):
        raise ValueError(f"the parameter {declaration!r} has no name")
    return words


def _c_parameter(declaration: str, aliases: dict[str, str], needs_type: bool) -> Parameter:
    is_array = "*" in declaration or "[" in declaration
    bare = _QUALIFIER.sub(" ", re.sub(r"\[.*\]|=.*", "", declaration, flags=re.DOTALL))
    *words, name = _words_of(bare, declaration)
    role, type_name = _role_of(name), " ".join(words)
    if is_array != (role in MATRICES) or "**" in declaration.replace(" ", ""):
        raise ValueError(f"the parameter {name!r} must be {'a pointer to numbers' if role in MATRICES else 'a number'}")
    for _ in range(len(aliases)):
        type_name = aliases.get(type_name, type_name).strip()
    dtype = _TYPES.get(type_name)
    if dtype is None and needs_type and not is_array:
        raise ValueError(f"the parameter {name!r} has the unknown type {type_name!r}; use one such as int or float")
    return Parameter(name, role, dtype)


def _wgsl(code: str, entry: str | None) -> KernelSignature:
    attributed = re.findall(r"((?:@\w+\s*(?:\((?:[^()]|\([^()]*\))*\)\s*)?)+)\bfn\s+(\w+)", code)
    entries = {name: attributes for attributes, name in attributed if "@compute" in attributes}
    entry, bindings = _only(list(entries), entry, list(entries)), tuple(_bindings(code))
    size = re.search(r"@workgroup_size\s*\(((?:[^()]|\([^()]*\))*)\)", entries[entry])
    block = c_source.without_suffixes(size[1]) if size else "1"
    return KernelSignature(entry, tuple(p for each in bindings for p in each.parameters), (), bindings, block)


def _bindings(code: str) -> Iterator[BufferBinding]:
    for attributes, space, access, name, type_name in _BINDING.findall(code):
        place = dict(re.findall(r"@(\w+)\s*\(\s*(\d+)", attributes))
        kind = space if space == "uniform" or "write" in access else "read-only-storage"
        struct = re.search(rf"\bstruct\s+{re.escape(type_name)}\s*\{{([^}}]*)", code)
        members = struct[1] if struct else f"{name}: {type_name}"
        if name.lower() in MATRICES or "array" in members:
            element = re.search(r"array\s*<\s*(f\d+)", members)  # integers may hold packed values of any type
            parameters = [Parameter(name, _role_of(name), _TYPES.get(element[1]) if element else None)]
        else:
            parameters = [_wgsl_field(*each) for each in re.findall(r"(\w+)\s*:\s*([^,;\s]+)", members)]
        yield BufferBinding(int(place.get("group", 0)), int(place.get("binding", 0)), kind, tuple(parameters))


def _wgsl_field(name: str, type_name: str) -> Parameter:
    role = PADDING if name.lower().startswith(("_", "pad")) else _role_of(name)
    if (dtype := _TYPES.get(type_name)) is None or dtype == dtypes.FLOAT16 or role in MATRICES:
        raise ValueError(f"the field {name!r} must be a size or a factor, of type u32, i32 or f32")
    return Parameter(name, role, dtype)
