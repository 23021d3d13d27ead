"""Writes a C file that holds a product's OpenCL kernels as text, builds them, and enqueues them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anygemm.export.product import WORKSPACE, ExportedLaunch, ExportedProduct
from anygemm.export.pruning import pruned
from anygemm.export.rendering import c_number, render
from anygemm.generators.gpu import Pointer, Scalar
from anygemm.support import c_source


def files_for(product: ExportedProduct) -> Mapping[str, str | bytes]:
    sources = {each.launch.source: each.launch.entry for each in product.launches}
    calls = []
    for each in product.launches:
        names = c_source.parameter_names(each.launch.source, each.launch.entry)
        arguments = list(zip(names, _arguments(product, each), strict=True))
        calls.append((each.launch, list(sources).index(each.launch.source), arguments))
    values: dict[str, Any] = {"kernels": [(pruned(source), entry) for source, entry in sources.items()], "calls": calls}
    used = {
        each.addresses[at.slot].buffer
        for each in product.launches
        for at in each.launch.arguments
        if type(at) is Pointer
    }
    values["unused_buffers"] = [
        name for name in (*(array.name for array in product.arrays), WORKSPACE) if name not in used
    ]
    return {f"{product.name}.{suffix}": render(f"opencl.{suffix}", product, **values) for suffix in ("h", "c")}


def _arguments(product: ExportedProduct, each: ExportedLaunch) -> Iterator[tuple[str, str]]:
    """Yields the C type and the initialiser of each of a kernel's parameters. A pointer takes two."""
    for argument in each.launch.arguments:
        if isinstance(argument, Pointer):
            array, offset = each.addresses[argument.slot]
            yield "cl_mem", f"{{{array}}}"
            argument = (np.uint64 if product.device.has_int64 else np.uint32)(offset + argument.offset)
        c_type, value = c_number(product.scalars[argument.index] if isinstance(argument, Scalar) else argument)
        yield c_type, value if value.startswith("{") else f"{{{value}}}"
