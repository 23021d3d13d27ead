"""Gathers the files of an export, with its example, and writes them."""

import ctypes
import os
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from anygemm.export import cpu, cuda, example, opencl, webgpu
from anygemm.export.product import ExportedProduct
from anygemm.export.rendering import FOLDER, render
from anygemm.support import c_source, storage

Files = Mapping[str, str | bytes]  # contents, by file name

_WRITERS: dict[str, Callable[[ExportedProduct], Files]] = {
    "cpu": cpu.files_for,
    "cuda": cuda.files_for,
    "opencl": opencl.files_for,
    "webgpu": webgpu.files_for,
}
_SHARED_TEMPLATES = ("header.h", "example_data.h")  # part of every export in C, whatever its target
# The keywords of C and C++ that the templates do not use themselves.
_KEYWORDS = (
    "and asm auto bool break case catch class continue default delete do enum export extern false float friend goto "
    "inline long namespace new not operator or private protected public register restrict short signed switch template "
    "this throw true try union unsigned using virtual volatile while xor"
)
# The last line of each text file is a comment with a checksum of the rest, which shows that nobody has edited it.
_COMMENTS = {".html": "<!-- {} -->\n", ".htm": "<!-- {} -->\n", "": "# {}\n"}


def files_of(product: ExportedProduct) -> Files:
    kind = product.device.kind
    _require_free_name(product.name, kind)
    files, data = {**_WRITERS[kind](product)}, example.data_for(product.case)
    if kind == "webgpu":
        return files | {"example.html": render("example.html", product, data=data)}
    return files | {
        "example.cu" if kind == "cuda" else "example.c": render(f"example_{kind}.c", product),
        "example_data.h": render("example_data.h", product, data=data),
        "Makefile": render("Makefile", product, kind=kind),
    }


def _require_free_name(name: str, kind: str) -> None:
    """Raises ValueError unless the name can be that of a C function beside the host code and the example."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError(f"the name {name!r} must start with a letter, and hold up to 64 letters, digits and _")
    templates = [path for path in FOLDER.iterdir() if kind in path.name or path.name in _SHARED_TEMPLATES]
    code = re.sub(r"(?m)\{\{.*?\}\}|\{#.*?#\}|^%.*", "", "\n".join(path.read_text("utf-8") for path in templates))
    taken = {*re.findall(r"\w+", c_source.bare(code)), *_KEYWORDS.split(), "a", "b", "c", "bias", "out"}
    is_in_c_library = os.name == "posix" and hasattr(ctypes.CDLL(None), name)
    if kind != "webgpu" and (name in taken or is_in_c_library or name.lower() in ("example", "example_data")):
        raise ValueError(f"the name {name!r} is taken in C or in the exported code; choose another")


def write(files: Files, folder: Path) -> None:
    """Writes the files into a folder, which is made if need be. Only an export's unedited files are replaced."""
    for path in (folder / name for name in files):
        if path.exists() and not _is_as_exported(path.with_suffix(".h") if path.suffix == ".o" else path):
            raise ValueError(f"{path} exists, and is not as an export left it; move it, or choose another --output")
    with storage.blaming(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        storage.replace(path, _sealed(content.encode(), path) if isinstance(content, str) else content)


def _sealed(content: bytes, path: Path) -> bytes:
    comment = _COMMENTS.get(path.suffix.lower(), "// {}\n")
    return content + comment.format(f"The checksum of this export is {zlib.crc32(content):08x}.").encode()


def _is_as_exported(path: Path) -> bool:
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    return _sealed(b"".join(lines[:-1]), path) == b"".join(lines)
