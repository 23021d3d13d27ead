"""Writes a product's CUDA kernels, each in a namespace of its own, and a host function that launches them."""

import re
import textwrap
from collections.abc import Mapping

import numpy as np

from anygemm.core.matrix import MAX_ALIGNMENT
from anygemm.export.product import ExportedLaunch, ExportedProduct
from anygemm.export.pruning import pruned
from anygemm.export.rendering import c_number, render
from anygemm.generators.gpu import Argument, CudaDevice, Pointer, Scalar, TensorMap
from anygemm.support import c_source

# What must follow a number's literal to give it each of these types.
_SUFFIXES = {"int32_t": "", "uint32_t": "", "float": "", "double": "", "int64_t": "LL", "uint64_t": "LL"}


def files_for(product: ExportedProduct) -> Mapping[str, str | bytes]:
    assert isinstance(product.device, CudaDevice)
    capability = product.device.capability
    sources = list(dict.fromkeys(each.launch.source for each in product.launches))
    kernels = [pruned(source, {"__CUDA_ARCH__": 10 * capability}).replace('extern "C" ', "") for source in sources]
    calls = []
    for each in product.launches:
        number = sources.index(each.launch.source)
        names = c_source.parameter_names(kernels[number], each.launch.entry)
        arguments = [_expression(product, each, argument) for argument in each.launch.arguments]
        calls.append((each.launch, f"kernel{number}::{each.launch.entry}", list(zip(names, arguments, strict=True))))
    values = {
        "kernels": [(kernel, re.findall(r"^#define (\w+)", kernel, re.MULTILINE)) for kernel in kernels],
        "calls": calls,
        "has_tensor_maps": any("tensor_map(" in value for *_, arguments in calls for _, value in arguments),
        "alignment": MAX_ALIGNMENT,
    }
    return {f"{product.name}.{suffix}": render(f"cuda.{suffix}", product, **values) for suffix in ("h", "cu")}


def _expression(product: ExportedProduct, each: ExportedLaunch, argument: Argument) -> str:
    """Returns a C++ expression that has an argument's bytes. `templates/cuda.cu` defines its functions."""
    if isinstance(argument, tuple):
        items = [_expression(product, each, item) for item in argument]
        if len(line := ", ".join(items)) < 100 and "\n" not in line:
            return f"fields({line})"
        return "fields(\n" + textwrap.indent(",\n".join(items), "    ") + ")"
    if isinstance(argument, Pointer):
        array, offset = each.addresses[argument.slot]
        offset += argument.offset
        return f"(const char*){array} + {offset}" if offset else array
    if isinstance(argument, TensorMap):
        element = "TFLOAT32" if argument.rounds_to_tf32 else f"UINT{8 * argument.itemsize}"
        lists = (f"{{{', '.join(map(str, sizes))}}}" for sizes in (argument.shape, argument.strides, argument.box))
        swizzle, promotion = (f"{size}B" if size else "NONE" for size in (argument.swizzle, argument.l2_promotion))
        return (
            f"tensor_map(error, {_expression(product, each, argument.base)}, {', '.join(lists)},\n"
            f"    CU_TENSOR_MAP_DATA_TYPE_{element}, CU_TENSOR_MAP_SWIZZLE_{swizzle}, "
            f"CU_TENSOR_MAP_L2_PROMOTION_{'L2_' * bool(argument.l2_promotion)}{promotion})"
        )
    number = product.scalars[argument.index] if isinstance(argument, Scalar) else argument
    if isinstance(number, np.complexfloating):
        return f"{'float' if number.itemsize == 8 else 'double'}2{c_number(number)[1]}"
    c_type, value = c_number(number)
    return value + _SUFFIXES[c_type] if c_type in _SUFFIXES else f"{c_type}({value})"
