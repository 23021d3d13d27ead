"""Writes an ES module that holds a product's WGSL kernels, and a table of their dispatches."""

import bisect
import struct
from collections.abc import Mapping
from typing import Any

from anygemm.export.product import WORKSPACE, ExportedProduct
from anygemm.export.pruning import pruned
from anygemm.export.rendering import render
from anygemm.runtimes.runtime import Region
from anygemm.runtimes.webgpu_bindings import Binder, with_writable
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import round_up

_OFFSET_ALIGNMENT = 256  # a browser's default minStorageBufferOffsetAlignment
_LARGEST_BUFFER = 256 << 20  # a browser's default maxBufferSize
_PLACEHOLDER = "placeholder"


def files_for(product: ExportedProduct) -> Mapping[str, str | bytes]:
    sources: list[str] = []
    plan = plan_of(product, sources)
    return {f"{product.name}.js": render("webgpu.js", product, plan=plan, sources=sources)}


def plan_of(product: ExportedProduct, sources: list[str]) -> dict[str, Any]:
    """Returns a product's plan as `templates/dispatching.js` takes it. Its kernels are added to `sources`."""
    sizes = {array.name: round_up(array.byte_count, 4) for array in product.arrays}
    scratch = {f"{WORKSPACE}{number}": size for number, size in enumerate(product.buffer_sizes)}
    for name, size in (sizes | scratch).items():
        if size > _LARGEST_BUFFER:
            raise UnsupportedError(f"{name} takes {size} bytes, past the {_LARGEST_BUFFER} of a browser's buffer")

    def in_own_buffer(address: Region) -> Region:
        """Each part of the workspace is a buffer here, since one that a dispatch writes to is writable throughout."""
        if address.buffer != WORKSPACE:
            return address
        number = bisect.bisect_right(product.buffer_starts, address.offset) - 1
        return Region(f"{WORKSPACE}{number}", address.offset - product.buffer_starts[number])

    dispatches = []
    for launch, addresses in product.launches:
        binder = Binder(launch, _OFFSET_ALIGNMENT, _PLACEHOLDER)
        ranges, writable, parameters = binder.bind(list(map(in_own_buffer, addresses)), product.scalars)
        if (source := pruned(with_writable(launch.source, writable))) not in sources:
            sources.append(source)
        if any(each["buffer"] == _PLACEHOLDER for each in ranges):
            scratch[_PLACEHOLDER] = 16
        dispatches.append(
            {
                "summary": launch.summary,
                "source": sources.index(source),
                "entry": launch.entry,
                "grid": launch.grid,
                "parameters": struct.unpack(f"{len(parameters) // 4}i", parameters),
                "bindings": [each | {"writable": flag} for each, flag in zip(ranges, writable, strict=True)],
            }
        )
    return {"sizes": sizes, "scratch": scratch, "dispatches": dispatches}
