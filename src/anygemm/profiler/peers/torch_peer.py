"""This peer calls PyTorch, on the CPU and on CUDA."""

import importlib.util
from typing import Any

from anygemm.generators.family import Device
from anygemm.profiler.cases import Case
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import (
    Function,
    Product,
    Route,
    cast_type,
    einsum_route,
    host_routes,
    rotating,
    ways_to_multiply,
)
from anygemm.profiler.pools import HostPool, OperandPool
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError


def absence(device: Device) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    if device.kind == "cuda":
        if not torch.cuda.is_available():
            return "this PyTorch was built without CUDA"
        torch.cuda.init()
    return None


def tensors(pool: OperandPool) -> list[Any]:
    """Returns each copy in a CPU or CUDA pool as a tensor that shares the pool's memory."""
    import torch

    dtype, steps = getattr(torch, pool.dtype.name), [stride // pool.dtype.itemsize for stride in pool.strides]
    if isinstance(pool, HostPool):
        rows = torch.from_numpy(pool.content)[None].view(dtype)
    else:
        rows = torch.as_tensor(pool, device=str(pool.runtime.device)).view(dtype)
    return list(rows.as_strided((len(rows), *pool.shape), (rows.shape[1], *steps)).unbind())


def routes(operands: Operands) -> list[Route]:
    import torch

    rotation = operands.rotation({name: tensors(pool) for name, pool in operands.pools.items()})
    ways = ways_to_multiply(torch.matmul, operands.case)
    return [route for way, matmul in ways.items() for route in _routes(operands, rotation, way, matmul)]


def einsum_routes(operands: Operands) -> list[Route]:
    import torch

    def einsum(subscripts: str, *arrays: Any) -> Any:
        return torch.einsum(subscripts, *(array.to(dtype) for array in arrays)).contiguous()

    dtype = getattr(torch, operands.case.c.dtype.name)
    rotation = operands.rotation({name: tensors(pool) for name, pool in operands.pools.items()})
    return [einsum_route(_with_precision(einsum, operands.case), operands.case, rotation)]


def _routes(operands: Operands, rotation: list[dict[str, Any]], way: str, matmul: Product) -> list[Route]:
    import torch

    case, kind = operands.case, operands.runtime.device.kind
    name, direct = _direct(case, kind, matmul)
    if kind == "cuda":
        return [Route(f"{name}{way}", rotating(_with_precision(direct, case), rotation))]

    wide = cast_type(operands)

    def cast(a: Any, b: Any, out: Any, **addends: Any) -> None:
        dtype = getattr(torch, str(wide))
        a = a.to(dtype)
        total = _finish(case, matmul(a, a.mT if case.symmetric else b.to(dtype)), **addends)
        # Go through int64, because an out-of-range float does not wrap around when it is cast to a narrow integer.
        out.copy_(total.long() if out.element_size() < 4 and not out.is_floating_point() else total)

    return host_routes(name, direct, cast if wide else None, operands, rotation[0], way)


def _direct(case: Case, kind: str, matmul: Product) -> tuple[str, Function]:
    """Returns a function that computes the case in the fewest PyTorch calls, without casting A or B.

    The name of the PyTorch function that does the multiplying comes first.
    """
    import torch

    a_type, b_type, out_type = case.a.dtype, case.b.dtype, case.c.dtype
    uniform = a_type == b_type == out_type
    one = torch.ones((), device=kind)

    def plain(a: Any, b: Any, out: Any) -> None:
        matmul(a, b, out=out)

    def unfused(a: Any, b: Any, out: Any, **addends: Any) -> None:
        _finish(case, matmul(a, b, out=out), **addends)

    def fused(a: Any, b: Any, out: Any, c: Any = None, bias: Any = None) -> None:
        multiply_add = torch.baddbmm if out.ndim > 2 else torch.addmm
        if a.ndim != b.ndim:
            a, b = a.expand(len(out), -1, -1), b.expand(len(out), -1, -1)
        if c is None and bias is not None:
            multiply_add(bias[0], a, b, alpha=case.alpha, out=out)
            _activate(case, out)
        else:
            multiply_add(out if c is None else c, a, b, alpha=case.alpha, beta=case.beta, out=out)
            _activate(case, out if bias is None else out.add_(bias))

    def widening(a: Any, b: Any, out: Any, **addends: Any) -> None:
        if a.ndim > b.ndim and matmul is not torch.matmul and case.is_plain and case.c.layout == "row":
            widening(a.flatten(0, 1), b, out.flatten(0, 1))
        elif a_type in dtypes.FLOAT8S:
            torch._scaled_mm(a, b, one, one, out_dtype=out.dtype, out=out)
        elif b_type == dtypes.INT8 and out_type == dtypes.INT32:
            torch._int_mm(a, b, out=out)
        elif b_type == dtypes.INT8:
            out.copy_(_finish(case, torch._int_mm(a, b).float(), **addends))
            return
        elif kind == "cuda":
            (torch.bmm if a.ndim > 2 else torch.mm)(a, b, out_dtype=out.dtype, out=out)
        else:
            raise UnsupportedError("PyTorch has no product of these types")
        _finish(case, out, **addends)

    is_batch = case.batch > 1
    if a_type in dtypes.FLOAT8S:
        return "_scaled_mm", widening
    if not uniform:
        return "_int_mm" if b_type == dtypes.INT8 else "bmm" if is_batch else "mm", widening
    if case.is_plain or matmul is not torch.matmul:
        return "matmul", plain if case.is_plain else unfused
    return "baddbmm" if is_batch else "addmm", fused


def _finish(case: Case, total: Any, c: Any = None, bias: Any = None) -> Any:
    """Applies the case's epilogue to `total`, in place."""
    if case.alpha != 1:
        total.mul_(case.alpha)
    if c is not None:
        total.add_(c, alpha=case.beta)
    return _activate(case, total if bias is None else total.add_(bias))


def _activate(case: Case, total: Any) -> Any:
    import torch

    if case.activation in ("gelu", "gelu_tanh"):
        return torch.ops.aten.gelu_(total, approximate="none" if case.activation == "gelu" else "tanh")
    return getattr(torch.nn.functional, case.activation)(total, inplace=True) if case.activation else total


def _with_precision(function: Function, case: Case) -> Function:
    """Wraps `function` so that PyTorch may use TF32 during the call, if the case asks for TF32."""
    import torch

    def permitting_tf32(*arguments: Any, **named: Any) -> Any:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return function(*arguments, **named)
        finally:
            torch.set_float32_matmul_precision(before)

    return permitting_tf32 if case.precision == "tf32" else function
