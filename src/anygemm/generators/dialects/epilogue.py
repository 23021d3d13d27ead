"""Prints a problem's epilogue as one pure device function, with a constant for each node of its expression.

The tables below give the format string of each operation. A table for a kind of type overrides `_ANY_TYPE`, and
`_OVERRIDES` overrides both for one dialect and type.
"""

from pathlib import Path
from typing import Any

import numpy as np

from anygemm.core.problem import Problem
from anygemm.core.reduction import LARGEST_KEY, NO_COLUMN, Reduction
from anygemm.epilogue.expression import Expression, Node
from anygemm.generators.dialects.dialect import CUDA, OPENCL, WGSL, Dialect, templates, type_name
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

# In these formats {0}, {1} and {2} are the inputs, {T} is the node's type and {U} is the unsigned integer
# type of the same size.
_ANY_TYPE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "where": "select({2}, {1}, {0})",
}
_BOOL = {"bitwise_xor": "{0} != {1}"}
_INTEGER = {  # signed overflow is undefined in C, so arithmetic goes through the unsigned type
    "add": "{T}({U}({0}) + {U}({1}))",
    "subtract": "{T}({U}({0}) - {U}({1}))",
    "multiply": "{T}({U}({0}) * {U}({1}))",
    "negative": "{T}({U}(0) - {U}({0}))",
    "absolute": "select({T}({U}(0) - {U}({0})), {0}, {0} > {T}(0))",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "left_shift": "{T}({U}({0}) << u32({1}))",
    "right_shift": "{0} >> u32({1})",
    "bit_count": "{T}(bit_count(u32({0})))",
    "view": "from_bits(u32({0}))",
}
_REAL = {
    "absolute": "fabs({0})",
    "view": "i32(bits_of({0}))",
    "multiply_add": "fma({0}, {1}, {2})",
    "minimum": "select({1}, {0}, {0} < {1} || is_nan({0}))",
    "maximum": "select({1}, {0}, {0} > {1} || is_nan({0}))",
} | {name: name + "({0})" for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "rint", "floor")}
_COMPLEX = {
    "add": "{T}({0}.x + {1}.x, {0}.y + {1}.y)",
    "subtract": "{T}({0}.x - {1}.x, {0}.y - {1}.y)",
    "multiply": "{T}(fma({0}.x, {1}.x, -{0}.y * {1}.y), fma({0}.x, {1}.y, {0}.y * {1}.x))",
    "divide": "divide_{T}({0}, {1})",
    "negative": "{T}(-{0}.x, -{0}.y)",
    "conjugate": "{T}({0}.x, -{0}.y)",
}
_BY_RANK = (_BOOL, _INTEGER, _REAL, _COMPLEX)  # indexed by `dtypes.rank`

_PORTABLE_SINES = {"sin": "accurate_sin({0})", "cos": "accurate_cos({0})"}  # defined in portable.c
_OVERRIDES = {
    # These multiplications are never fused with a later addition, so they round as NumPy's do.
    (CUDA, dtypes.FLOAT32): {
        "multiply": "__fmul_rn({0}, {1})",
        "minimum": "minimum({0}, {1})",
        "maximum": "maximum({0}, {1})",
        **_PORTABLE_SINES,
    },
    (CUDA, dtypes.FLOAT64): {"multiply": "__dmul_rn({0}, {1})", "view": "__double_as_longlong({0})"},
    (CUDA, dtypes.INT64): {"view": "__longlong_as_double({0})"},
    (OPENCL, dtypes.FLOAT64): {"view": "as_long({0})"},
    (OPENCL, dtypes.INT64): {"view": "as_double({0})"},
    # WGSL lets a compiler assume that there is no NaN, and allows large errors in tanh, log, sin and cos.
    (WGSL, dtypes.FLOAT32): {
        "not_equal": "{0} != {1} || is_nan({0}) || is_nan({1})",
        "tanh": "accurate_tanh({0})",
        "log": "accurate_log({0})",
        **_PORTABLE_SINES,
    },
}
_QUICK = {"exp": "quick_exp({0})", "divide": "{0} * quick_rcp({1})"}  # CUDA's hardware approximations
_ARITHMETIC = {"add", "subtract", "multiply", "divide"}
# Operations whose result can jump when an input changes by one bit.
_STEP_FUNCTIONS = {"rint", "floor", "equal", "not_equal", "less", "less_equal", "cast"}


def epilogue_function(problem: Problem, dialect: Dialect = CUDA, *, inline: bool = True) -> str:
    """Returns the source of `epilogue(sum, operand0, ..., scalar0, ...)`, which needs the dialect's prelude before it.

    That function takes an element of every operand of the problem, and then the scalars that the epilogue reads, by
    ascending number. Its arguments and result have working types (see `dtypes.working`). `inline=False` has an effect
    only on CUDA. If the result is reduced, the functions of `reduction.c` are appended. If it is gated,
    `gate(gate, up)` is. A second result adds `second_epilogue`, which has the parameters of `epilogue`.
    """
    parameters = [(problem.accumulator, "sum")]
    parameters += [(dtypes.working(each.dtype), f"operand{index}") for index, each in enumerate(problem.operands)]
    parameters += [(dtype, f"scalar{index}") for index, dtype in sorted(problem.epilogue.scalars.items())]
    qualifier = "__device__ __noinline__" if dialect is CUDA and not inline else "inline"
    dtype, lines = (
        problem.epilogue.dtype,
        _function(qualifier, "epilogue", parameters, problem.epilogue, problem, dialect),
    )
    if problem.second_epilogue:
        lines += _function(qualifier, "second_epilogue", parameters, problem.second_epilogue, problem, dialect)
    if gate := problem.out.gate:
        inputs = [(dtype, "operand0"), (dtype, "operand1")]
        lines += _function(qualifier, "gate", inputs, gate.expression(dtype), problem, dialect)
    if reduction := (problem.records or problem.out).reduction:
        lines.append(_reduction_functions(reduction, dtype, dialect))
    return dialect.translate("\n".join(lines))


def algebra_functions(problem: Problem, dialect: Dialect) -> str:
    """Returns the source of `fold_term(sum, a, b)` and `fold_sums(sum, other)`, for the problem's algebra."""
    dtype, algebra = problem.accumulator, problem.algebra
    parameters = [(dtype, name) for name in ("sum", "operand0", "operand1")]
    lines = _function("inline", "fold_term", parameters, algebra.step(dtype), problem, dialect)
    lines += _function("inline", "fold_sums", parameters[:2], algebra.merge(dtype), problem, dialect)
    return dialect.translate("\n".join(lines))


def _function(
    qualifier: str, name: str, parameters: list[tuple[DType, str]], body: Expression, problem: Problem, dialect: Dialect
) -> list[str]:
    """Returns the lines of a function that computes one expression of the problem."""
    nodes, signature = body.nodes, ", ".join(f"{type_name(dtype)} {parameter}" for dtype, parameter in parameters)
    quick, sensitive = _quick_formats(problem, dialect), _feeding_step_functions(nodes)
    lines = [f"{qualifier} {type_name(body.dtype)} {name}({signature}) {{"]
    for position, node in enumerate(nodes):
        value = _value(node, nodes, dialect, {} if position in sensitive or node.dtype != dtypes.FLOAT32 else quick)
        if dialect is WGSL and problem.batch_invariant and node.dtype == dtypes.FLOAT32 and node.op in _ARITHMETIC:
            value = f"fenced({value})"  # two kernels might fuse or regroup different operations
        lines.append(f"    const {type_name(node.dtype)} v{position} = {value};")
    return [*lines, f"    return v{len(nodes) - 1};", "}", ""]


def _reduction_functions(reduction: Reduction, dtype: DType, dialect: Dialect) -> str:
    folded = "min({0}, {1})" if reduction.op == "least_two" else _format(reduction.fold, dtype, dialect)
    return (
        templates(Path(__file__).parent)
        .get_template("reduction.c")
        .render(
            reduction=reduction,
            T=type_name(dtype),
            S=type_name(reduction.second_type(dtype)),
            folded=folded.format("a", "b", T=type_name(dtype), U=f"u{8 * dtype.itemsize}"),
            is_cuda=dialect is CUDA,
            largest=dtype in dtypes.FLOATS and literal(np.finfo(dtype).max, dtype),
            largest_key=literal(LARGEST_KEY, dtypes.FLOAT32),
            no_column=NO_COLUMN,
        )
    )


def _format(op: str, dtype: DType, dialect: Dialect) -> str:
    return (_ANY_TYPE | _BY_RANK[dtypes.rank(dtype)] | _OVERRIDES.get((dialect, dtype), {}))[op]


def _quick_formats(problem: Problem, dialect: Dialect) -> dict[str, str]:
    """Returns formats that are faster but approximate, if rounding the result to a narrow float hides their error."""
    stored = problem.out.dtype
    if dialect is not CUDA or stored not in dtypes.FLOATS or stored.itemsize > 2:
        return {}
    formats = dict(_QUICK)
    if stored != dtypes.FLOAT16:  # these are good to 11 bits, which float16 would show
        formats |= {"tanh": "quick_tanh({0})", "erf": "quick_erf({0})"}
    if not problem.batch_invariant:  # two kernels might fuse different multiplications
        formats["multiply"] = _ANY_TYPE["multiply"]
    return formats


def _feeding_step_functions(nodes: tuple[Node, ...]) -> set[int]:
    """Returns the positions of the nodes that a step function depends on, directly or not.

    These nodes must not be approximated, as an error of one bit could become a whole step: floor(6 / 3) could be 1.
    """
    found: set[int] = set()
    for position, node in reversed(list(enumerate(nodes))):
        if position in found or node.op in _STEP_FUNCTIONS:
            found.update(node.inputs)
    return found


def _value(node: Node, nodes: tuple[Node, ...], dialect: Dialect, quick: dict[str, str]) -> str:
    """Returns the C expression for one node. A format in `quick` takes the place of the exact one."""
    inputs = [f"v{position}" for position in node.inputs]
    match node.op:
        case "sum":
            return "sum"
        case "operand" | "scalar":
            return f"{node.op}{node.detail}"
        case "constant":
            return literal(node.detail, node.dtype)
        case "cast":
            return cast(inputs[0], nodes[node.inputs[0]].dtype, node.dtype, dialect)
        case "round_to":
            return f"decode_{type_name(node.detail)}(encode_{type_name(node.detail)}({inputs[0]}))"
    dtype = nodes[node.inputs[-1]].dtype
    return (quick.get(node.op) or _format(node.op, dtype, dialect)).format(
        *inputs, T=type_name(dtype), U=f"u{8 * dtype.itemsize}"
    )


def literal(number: Any, dtype: DType) -> str:
    """Returns a C expression for `number` as a constant of type `dtype`."""
    value: Any = np.asarray(number).astype(dtype)[()]
    if dtype == dtypes.BOOL:
        return str(value).lower()
    if dtype in dtypes.COMPLEXES:
        return f"{type_name(dtype)}({literal(value.real, value.real.dtype)}, {literal(value.imag, value.real.dtype)})"
    if dtype in dtypes.FLOATS and np.isinf(value):
        return f"{type_name(dtype)}(from_bits({int(np.float32(value).view(np.uint32)):#x}u))"
    if dtype in dtypes.FLOATS:
        return repr(float(value)) + "f" * (dtype == dtypes.FLOAT32)
    return f"{type_name(dtype)}({int(value) % 2**64:#x}ul)" if dtype.itemsize == 8 else f"{type_name(dtype)}({value})"


def cast(value: str, source: DType, target: DType, dialect: Dialect) -> str:
    """Returns a C expression that converts `value` between working types, as the epilogue's `cast` operation does.

    A float that becomes an integer is truncated and saturated, and NaN becomes 0. `value` may be printed more than
    once.
    """
    name = type_name(target)
    if source == target:
        return value
    if target in dtypes.COMPLEXES:
        part = dtypes.part_of(target)
        if source in dtypes.COMPLEXES:
            return f"{name}({type_name(part)}({value}.x), {type_name(part)}({value}.y))"
        return f"{name}({cast(value, source, part, dialect)}, {literal(0, part)})"
    if target == dtypes.BOOL:
        if source in dtypes.COMPLEXES:
            return f"({value}.x != 0 || {value}.y != 0)"
        return f"({value} != {literal(0, source)}" + (f" || is_nan({value}))" if source in dtypes.FLOATS else ")")
    if source not in dtypes.FLOATS or target in dtypes.FLOATS:
        return f"{name}({value})"
    if dialect is CUDA and source.itemsize == target.itemsize == 4:  # CUDA's conversion follows the same rules
        return f"__float2{'u' * (target.kind == 'u')}int_rz({value})"
    limits = np.iinfo(target)
    inside = f"select({name}({value}), {literal(limits.min, target)}, {value} <= {literal(limits.min, source)})"
    clamped = f"select({inside}, {literal(limits.max, target)}, {value} >= {literal(float(limits.max), source)})"
    return f"select({clamped}, {name}(0), is_nan({value}))"
