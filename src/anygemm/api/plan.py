"""The public function `plan`, and the `Plan` that it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from anygemm import frameworks
from anygemm.api.keywords import Activation, DeviceLike, KernelLike, single_out
from anygemm.call import dispatch, fast_path
from anygemm.call.cache import plan_for
from anygemm.call.operation import Call
from anygemm.core.options import options_of
from anygemm.core.problem import Precision
from anygemm.core.slots import FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.core.views import View
from anygemm.epilogue.tracing import NUMBERS
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.matmul.arguments import TERM_NAMES, formula_of, record_arguments, term_names, terms_of
from anygemm.ops.reduce.operation import Reduce, ReduceName

if TYPE_CHECKING:
    from anygemm.call.plan import CallPlan


class Plan:
    """A call to `gemm` that has been planned once, and can be inspected or run many times. `plan` makes one.

    Call it with new arrays of the planned shapes, strides and types. It keeps the numbers and the options that it was
    planned with, and none of the arrays. `print` it to see the kernel, why that was chosen, the steps and the
    workspace. That text, `kernel` and `source` may change between releases.

    Example:
        >>> a, b = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
        >>> step = ag.plan(a, b)
        >>> step.kernel.startswith("cpu."), step.kernel in str(step)
        (True, True)
        >>> step(a, b).shape
        (2, 4)
    """

    def __init__(self, call: Call, arrays: Sequence[Any], scalars: Sequence[Any], terms: Sequence[Any]) -> None:
        if any(map(frameworks.is_lazy, arrays)):
            raise TypeError("Dask arrays cannot be planned: their product is a graph, which is its own plan")
        natives, _ = frameworks.naturalise(arrays, call.operation.array_names)
        self._planned, self._views = plan_for(call, natives)[0], frameworks.views_of(natives)
        self._program = self._planned.program if self._planned else None
        self._call, self._scalars = call, scalars
        named = dict(zip(term_names(len(terms) - len(TERM_NAMES)), terms, strict=True))
        self._numbers = {name: value for name, value in named.items() if isinstance(value, NUMBERS)}
        self._array_names = {name for name, value in named.items() if value is not None} - self._numbers.keys()
        self._names = call.operation.array_names[FIRST_OPERAND_SLOT:]  # the arrays that the epilogue reads

    @property
    def kernel(self) -> str:
        """The name of the chosen kernel with its parameters, in the form that `kernel=` takes."""
        if not self._program:
            return "numpy.matmul"
        return self._program.choice.name if self._program.choice else "none"

    @property
    def source(self) -> str:
        """The generated source code of all the plan's kernels."""
        return self._program.source if self._program else ""

    @property
    def workspace(self) -> int:
        """The bytes of scratch memory that each call allocates on the arrays' device."""
        return sum(self._program.workspace.sizes) if self._program else 0

    def __str__(self) -> str:
        if not self._planned:
            return "kernel: numpy.matmul\nwhy: object and longdouble products go to NumPy"
        return "\n".join(self._planned.describe())

    def __repr__(self) -> str:
        return f"<anygemm.Plan {self.kernel}>"

    def __call__(
        self, a: Any, b: Any, c: Any = None, *, operands: Sequence[Any] = (), out: Any = None, **arrays: Any
    ) -> Any:
        """Runs the planned product on new arrays, which must have the planned shapes, strides, types and device.

        Args:
            a, b: The factors.
            c, operands: As in `gemm`. They are needed if they were planned as arrays.
            out: An array to store the result in. It is optional, whether or not the plan was made with one.
            **arrays: Those of `bias`, `scale_a`, `scale_b`, `alpha` and `beta` that were planned as arrays.

        Returns:
            `out`, or else a new array, as from `gemm`.

        Raises:
            ValueError: An array differs from the planned one, or a tensor requires a gradient.
            TypeError: A planned array is missing, or a planned number is given another value.

        Example:
            >>> a, bias = np.eye(2), np.zeros(2)
            >>> step = ag.plan(a, a, alpha=10, bias=bias)
            >>> step(a, 2 * a, bias=bias + 1).tolist()
            [[21.0, 1.0], [1.0, 21.0]]
        """
        if c is not None:
            arrays["c"] = c
        if type(operands) is not tuple or operands:  # `operands` may be an array, which has no truth value
            arrays |= {f"operands[{index}]": operand for index, operand in enumerate(operands)}
        given = (a, b, out, *map(arrays.get, self._names)) if self._names else (a, b, out)
        if needs_operator(given, casts=False):
            raise ValueError("a plan records no gradients and cannot be compiled; call gemm, or use torch.no_grad()")
        if len(arrays) != len(self._names):
            self._check_names(arrays)
        if type(outcome := fast_path.run(self, given, self._scalars)) is not tuple:
            return outcome  # a tuple would be the keys that the fast path did not find
        self._check_names(arrays)
        if all(type(array) in frameworks.ADAPTERS for array in given):
            return self._run(given, outcome)
        natives, restore = frameworks.naturalise(given, self._call.operation.array_names)
        return restore(self._run(tuple(natives), None))

    def _check_names(self, named: dict[str, Any]) -> None:
        """Raises TypeError unless the epilogue's arguments are the planned arrays, and perhaps unchanged numbers."""
        for name, value in named.items():
            is_unchanged = isinstance(value, NUMBERS) and value == self._numbers.get(name)
            if value is not None and name not in self._array_names and not is_unchanged:
                raise TypeError(f"{name} was not planned as an array; a plan keeps the numbers that it was made with")
        if missing := [name for name in self._names if named.get(name) is None]:
            raise TypeError(f"the plan needs {', '.join(missing)} as well: it keeps no array")

    def _run(self, arrays: tuple[Any, ...], keys: fast_path.Keys | None) -> Any:
        """Runs a call that the fast path declined, and teaches the fast path that call if it is a single launch."""
        call, planned_out = self._call, self._views[OUT_SLOT]
        is_typed_by_out = planned_out and call.options.dtype is None and not isinstance(call.operation, Reduce)
        if arrays[OUT_SLOT] is None and is_typed_by_out:  # the result keeps the type that was planned
            call = Call(call.operation, call.options._replace(dtype=planned_out.dtype))
        plan, addresses = plan_for(call, arrays)
        # The arrays may need another plan for a reason that is no fault of the caller's, such as their alignment.
        if plan is not self._planned or not plan:
            self._compare(plan, plan.views if plan else frameworks.views_of(arrays))
        if not plan:
            return dispatch.run(call, arrays, self._scalars)
        if keys and plan.is_one_launch:
            fast_path.learn(self, plan, arrays, keys)
        return plan.run(arrays, addresses, self._scalars)

    def _compare(self, plan: CallPlan | None, views: Sequence[View]) -> None:
        """Raises ValueError if an array's type, shape, strides or device differs from the planned one's."""
        planned = self._planned
        for name, old, new in zip(self._call.operation.array_names, self._views, views, strict=True):
            if name == "out" and new and not old and planned:
                old = replace(planned.product.result, strides=new.strides)
            if old and new and _layout(old) != _layout(new):
                raise ValueError(f"{name} was planned as {_layout(old)}, but is {_layout(new)}")
        if plan and planned and plan.home is not planned.home:
            raise ValueError(f"the plan is for arrays on {planned.home.device}, but these are on {plan.home.device}")


def _layout(view: View) -> str:
    """Describes an array, for comparing and for error messages. Strides that are never used do not count."""
    strides = tuple(stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=False))
    return f"{view.dtype} of shape {view.shape}" + f" with strides {strides}" * (0 not in view.shape)


def plan(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    reduce: ReduceName | None = None,
    out: Any = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Plan:
    """Plans a call to `gemm` without running it.

    `gemm` caches its own plans, so this is not needed to avoid planning twice. Use it to see what would run and why, or
    to save the time that each call of `gemm` spends on its arguments.

    Args:
        a, b, c, alpha, beta, scale_a, scale_b, bias, activation, epilogue, operands, reduce, out: As in `gemm`. The
            plan keeps the numbers among them, and only the shapes, strides, types and device of the arrays.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`.

    Returns:
        A `Plan`, which can be printed, or called with new arrays.

    Raises:
        ValueError: The shapes do not fit, or an option is wrong, as in `gemm`.
        TypeError: An array is a Dask array, or a type or the epilogue is wrong, as in `gemm`.

    Example:
        >>> a = np.array([[1.0, -2.0], [3.0, -4.0]])
        >>> step = ag.plan(a, np.eye(2), activation="relu")
        >>> step(-a, np.eye(2)).tolist()
        [[0.0, 2.0], [0.0, 4.0]]
    """
    terms = terms_of(alpha, scale_a, scale_b, beta, c, bias, operands)
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    call, pick, scalars = record_arguments(terms, activation, epilogue, options)
    if reduce is not None:
        call = Call(Reduce(formula_of(call), reduce), options)
    return Plan(call, pick((a, b, single_out(out), *terms)), scalars, terms)
