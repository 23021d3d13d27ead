"""A call's result depends on its arguments alone, whatever calls came before it.

The calls are drawn from few shapes and types, so that each cache meets many that differ in just one argument.
"""

import contextlib
import random
import types

import numpy as np
import pytest
from hypothesis import settings

import anygemm as ag
from anygemm.call import cache
from tests.support import random_values, require, small_integers

SIDE = 6  # every array is square, so that any call fits the shapes of any other
SPELLINGS = [None, None, None, np.dtype("float64"), "float64", np.float64, float]
EINSUMS = {"ij,jk->ik": 2, "ij,jk->ki": 2, "ij,kj->ik": 2, "ij,ij->i": 2, "ij->ji": 1, "ij,jk,kl->il": 3}
state = types.SimpleNamespace(scale=2)
SCALE = 2


def holder():
    """A function whose attribute an epilogue reads."""


EPILOGUES = [
    lambda x: x * SCALE,
    lambda x: x * state.scale,
    lambda x: x * (holder if SCALE else state).scale,
    lambda x: np.maximum(x, SCALE) if SCALE > 2 else x + SCALE,
]


class Caller:
    """Each method makes one call, and returns its result and a reference for that, which NumPy has computed exactly."""

    def __init__(self, seed, device, library):
        self.draw, self.device, self.library, self.plans = random.Random(seed), device, library, []

    def arrays(self, count):
        self.dtype = np.dtype(self.draw.choice(["float32", "int32" if self.device == "webgpu" else "int64"]))
        drawn = [small_integers((SIDE, SIDE), self.dtype, self.draw.randrange(3)) for _ in range(count)]
        return [self.draw.choice([each, each, each.T, drawn[0], drawn[0].T]) for each in drawn]

    def given(self, *arrays):
        return [self.library(each) for each in arrays]

    def options(self):
        """Often none, since most quick paths are for such calls."""
        if self.device == "cpu" and self.draw.random() < 0.4:
            return {}
        options = {"device": self.device} if self.device != "cpu" or self.draw.random() < 0.1 else {}
        choices = {"dtype": SPELLINGS, "memory": [None] * 7 + [1 << 22], "batch_invariant": [False] * 7 + [True]}
        options |= {name: self.draw.choice(values) for name, values in choices.items()}
        options["dtype"] = None if self.device == "webgpu" else options["dtype"]
        self.dtype = self.dtype if options["dtype"] is None else np.dtype(options["dtype"])
        return options

    def matmul(self):
        a, b = self.arrays(2)
        function, options = self.draw.choice([ag.matmul, ag.dot, ag.gemm]), self.options()
        if self.draw.random() < 0.3:
            out = np.empty_like(a, self.dtype, "C")
            if out.dtype == a.dtype and self.draw.random() < 0.5:
                out = a = a.copy()
            expected = a @ b
            return function(*self.given(a, b), out=self.library(out), **options), expected
        return function(*self.given(a, b), **options), a @ b

    def tensordot(self):
        (a, b), axes = self.arrays(2), self.draw.choice([1, 2, (0, 0), (0, 1), (1, 1)])
        return ag.tensordot(*self.given(a, b), axes, **self.options()), np.tensordot(a, b, axes)

    def einsum(self):
        subscripts, count = self.draw.choice(list(EINSUMS.items()))
        paths = [["einsum_path", *[self.draw.choice([(0, 1), (1, 0)]) for _ in range(count - 1)]]] * (count > 1)
        operands, optimize = self.arrays(count), self.draw.choice([True, True, False, "greedy", ("greedy", 9), *paths])
        result = ag.einsum(subscripts, *self.given(*operands), optimize=optimize, **self.options())
        return result, np.einsum(subscripts, *operands)

    def gemm(self):
        global SCALE
        SCALE, state.scale, holder.scale = (self.draw.choice([2, 3]) for _ in range(3))
        (a, b, c), alpha, beta = self.arrays(3), *(self.draw.choice([0, 1, 2, 3]) for _ in range(2))
        epilogue = self.draw.choice([None, *EPILOGUES])
        terms = {"alpha": alpha, "beta": beta, "epilogue": epilogue} if epilogue is None else {"epilogue": epilogue}
        expected = epilogue(a @ b + c) if epilogue else alpha * (a @ b) + beta * c
        return ag.gemm(*self.given(a, b, c), **terms, **self.options()), expected

    def layer(self):
        (a, b, bias), activation = self.arrays(3), self.draw.choice([None, "relu"])
        bias = self.draw.choice([None, bias, bias[0]])
        terms = {} if bias is None else {"bias": self.library(bias)}
        expected = a @ b + (0 if bias is None else bias)
        result = ag.gemm(*self.given(a, b), activation=activation, **terms, **self.options())
        return result, np.maximum(expected, 0) if activation else expected

    def planned(self):
        a, b = (np.ascontiguousarray(each) for each in self.arrays(2))
        if not (fitting := [each for each in self.plans if each[0] == a.dtype]) or self.draw.random() < 0.2:
            alpha, options = self.draw.choice([2, 3]), self.options()
            fitting = [(a.dtype, self.dtype, alpha, ag.plan(*self.given(a, b), alpha=alpha, **options))]
            self.plans += fitting
        _, self.dtype, alpha, plan = self.draw.choice(fitting)
        return plan(*self.given(a, b)), alpha * (a @ b)

    def packed(self):
        a, b = self.arrays(2)
        return ag.matmul(self.library(a), ag.pack(self.library(b)), **self.options()), a @ b

    def grouped(self):
        (a, *bs), end = self.arrays(3), self.draw.randint(0, SIDE)
        result = ag.grouped_matmul(*self.given(a, np.stack(bs)), [end, SIDE], **self.options())
        return result, np.concatenate([a[:end] @ bs[0], a[end:] @ bs[1]])

    def reduced(self):
        (a, b), op = self.arrays(2), self.draw.choice(["max", "min", "sum"])
        return ag.gemm(*self.given(a, b), reduce=op, **self.options()), getattr(a @ b, op)(-1)

    def search(self):
        x, y = (each.astype("float32") for each in self.arrays(2))
        self.dtype, metric, k = x.dtype, self.draw.choice(["sqeuclidean", "inner"]), self.draw.choice([None, 1, 2])
        true = x @ y.T if metric == "inner" else np.square(x[:, None] - y).sum(-1)
        if k is None:
            return ag.distances(*self.given(x, y), metric=metric, **self.options()), true
        best = np.sort(true)[:, :: -1 if metric == "inner" else 1][:, :k]
        return ag.nearest(*self.given(x, y), k, metric=metric, **self.options())[0], best


CALLS = [Caller.matmul, Caller.einsum, Caller.gemm] * 3 + [
    Caller.layer,
    Caller.tensordot,
    Caller.planned,
    Caller.packed,
]
RARER_CALLS = [Caller.grouped, Caller.reduced, Caller.search]


def check_a_sequence(caller, calls, length):
    history = []
    with contextlib.ExitStack() as switch:
        for _ in range(length):
            if (chance := caller.draw.random()) < 0.01:
                cache.forget_plans()
            elif chance < 0.02:
                switch.enter_context(ag.accelerate())
            elif chance < 0.04:
                switch.close()
            history.append((call := caller.draw.choice(calls)).__name__)
            result, expected = call(caller)
            np.testing.assert_array_equal(
                np.asarray(result), expected.astype(caller.dtype), str(history[-8:]), strict=True
            )


def test_arrays():
    examples = settings().max_examples
    check_a_sequence(Caller(examples, "cpu", np.asarray), CALLS * 2 + RARER_CALLS, 60 * examples)


def test_tensors():
    examples = settings().max_examples
    check_a_sequence(Caller(examples + 1, "cpu", pytest.importorskip("torch").from_numpy), CALLS, 30 * examples)


@pytest.mark.parametrize("device", ["cuda", "opencl", "webgpu"])
def test_arrays_sent_to_a_gpu(device):
    examples = settings().max_examples
    check_a_sequence(Caller(examples, require(device), np.asarray), CALLS + RARER_CALLS * (examples > 100), examples)


def test_tensors_on_cuda():
    torch, examples = pytest.importorskip("torch"), settings().max_examples

    def to_host(call):
        return lambda caller: ((pair := call(caller))[0].cpu(), pair[1])

    caller = Caller(examples, require("cuda"), lambda array: torch.from_numpy(array).cuda())
    check_a_sequence(caller, [to_host(call) for call in CALLS + RARER_CALLS], 12 * examples)


def test_the_bits_of_a_call_are_those_of_its_first_time(device):
    """Random floats, whose sums show their order."""
    draw, first = random.Random(0), {}
    pool = [random_values((40, 40), "float32", seed) for seed in range(2)]
    calls = [
        lambda a, b: ag.matmul(a, b, device=device),
        lambda a, b: ag.matmul(a[0], b, device=device),
        lambda a, b: ag.matmul(a, b.T, device=device),
        lambda a, b: ag.einsum("ij,jk,kl", a, b, a, device=device),
    ]
    for _ in range(settings().max_examples * (200 if device == "cpu" else 2)):
        if draw.random() < 0.002:
            cache.forget_plans()
        call, a, b = key = draw.choice(calls), draw.randrange(2), draw.randrange(2)
        assert first.setdefault(key, bits := call(pool[a], pool[b]).tobytes()) == bits


def test_an_einsums_options_do_not_stay_for_later_calls():
    a, b = small_integers((4, 4), "float32"), small_integers((4, 4), "float32", 1)
    for _ in range(3):
        ag.einsum("ij,jk->ik", a, b, optimize=["einsum_path", (1, 0)])
        assert (ag.einsum("ij,jk->ik", a, b) == a @ b).all()
        ag.einsum("ij,jk->ik", wide := np.array([[2**53 + 1]]), one := np.array([[1]]), dtype=np.dtype("float64"))
        assert ag.einsum("ij,jk->ik", wide, one).item() == 2**53 + 1


def test_the_dtype_float64_is_not_taken_for_none():
    a = np.float32([[1, 2**-30]])
    for product in (ag.matmul, ag.gemm, ag.dot) * 2:
        assert product(a, np.ones((2, 1), "float32"), dtype=np.dtype("float64")).item() == 1 + 2**-30
