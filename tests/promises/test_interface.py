"""Programs for a released version keep working. A name leaves these tables only with a note in CHANGELOG.md."""

import importlib
import inspect
import operator

import numpy as np
import pytest
import typer

import anygemm as ag
from anygemm.cli.commands import app

OPTIONS = "dtype=None, device=None, kernel=None, precision='ieee', memory=None, batch_invariant=False"
GEMM = (
    "a, b, c=None, *, alpha=1, beta=1, scale_a=None, scale_b=None, bias=None, activation=None, epilogue=None, "
    f"operands=(), out=None, {OPTIONS}"
)
LAYER = "*, precision='ieee', batch_invariant=False"
SIGNATURES = {
    "anygemm:matmul": f"a, b, /, out=None, *, {OPTIONS}",
    "anygemm:gemm": GEMM,
    "anygemm:plan": GEMM,
    "anygemm:grouped_matmul": f"a, b, offsets, *, out=None, {OPTIONS}",
    "anygemm:pack": "b",
    "anygemm:devices": "",
    "anygemm:kernels": "device='cpu'",
    "anygemm:to_device": "x, device",
    "anygemm:synchronize": "device='cpu'",
    "anygemm:Plan.__call__": "self, a, b, c=None, *, operands=(), out=None, **arrays",
    "anygemm:Array.numpy": "self",
    "anygemm.torch:Linear": f"in_features, out_features, bias=True, device=None, dtype=None, {LAYER}",
    "anygemm.torch:swap_linears": f"model, {LAYER}",
}
KEEP_EARLIER_VALUES = ["anygemm.torch:swap_linears"]  # its options default to None, and a test below holds their effect

PROBLEM = "--device --m --n --k --batch_count --batch --A --B --C --D --threads"
FLAGS = {
    "bench": f"""{PROBLEM} --alpha --beta --bias --activation --precision --shapes --suite --kernels --ignore-kernels
        --all-configs --operation --mode --peers --show-peers --warmup-iterations --profiling-iterations --iterations
        --profiling-duration --dist --seed --verification-enabled --save-workspace --output --append --tags --roofline
        --no-roofline --threshold --perf-margin""",
    "ladder": f"{PROBLEM} --alpha --beta --peers --profiling-duration --output --append --tags",
    "tune": f"""{PROBLEM} --precision --shapes --suite --kernels --budget --profiling-duration --output --export
        --import""",
    "report": "files --output",
    "devices": "",
    "explain": f"{PROBLEM} --alpha --beta --bias --activation --precision --kernel --kernels --source",
    "multiply": "a b --output -o --dtype --device --memory",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds(name):
    module, attribute = name.split(":")
    if module == "anygemm.torch":
        pytest.importorskip("torch")
    now = inspect.signature(operator.attrgetter(attribute)(importlib.import_module(module))).parameters
    then = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    for position, old in enumerate(then.values()):
        assert now[old.name].kind == old.kind, old
        assert old.kind >= old.KEYWORD_ONLY or list(now)[position] == old.name, old
        assert now[old.name].default == (None if name in KEEP_EARLIER_VALUES and position else old.default), old
    assert not [new for new in now.values() if new.name not in then and new.default is new.empty]


def test_a_first_swap_has_the_released_defaults():
    torch = pytest.importorskip("torch")
    from anygemm.torch import swap_linears

    layer = swap_linears(torch.nn.Linear(2, 2))
    assert (layer.precision, layer.batch_invariant) == ("ieee", False)


def test_the_released_classes_keep_their_members():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    array, packed, plan = ag.to_device(x, "cpu"), ag.pack(x.T), ag.plan(x, x.T)
    assert (type(array), type(packed), type(plan)) == (ag.Array, ag.Packed, ag.Plan)
    assert (array.shape, array.dtype, array.ndim, array.device) == ((2, 3), np.float32, 2, "cpu")
    assert (packed.shape, packed.dtype, packed.device) == ((3, 2), np.float32, "cpu")
    for product in ((array @ array.T).numpy(), np.from_dlpack(x @ array.T), x @ packed, plan(x, x.T)):
        assert product.tolist() == [[5, 14], [14, 50]]
    assert plan.kernel in str(plan) and "define" in plan.source and plan.workspace == 0
    assert {"cpu.naive", "cpu.threads", "cpu.transposed", "cpu.simd", "cpu.blocked"} <= set(map(str, ag.kernels()))
    assert {name.partition(":")[2] for name in SIGNATURES if "." not in name} <= set(ag.__all__)


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_is_still_taken(command):
    parameters, released = typer.main.get_command(app).commands[command].params, set(FLAGS[command].split())
    assert released <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert all(released & set(each.opts) for each in parameters if each.required)
