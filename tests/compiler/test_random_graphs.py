"""Whichever launches the main pass chooses, a random graph computes what it did before.

The graphs are run node by node, without Inductor, and in float32, so that the comparison can be close.
"""

import copy
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch._guards import detect_fake_mode  # noqa: E402
from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch._inductor.fx_passes.post_grad import view_to_reshape  # noqa: E402
from torch._inductor.virtualized import V  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional  # noqa: E402

from anygemm.compiler import fusion, products  # noqa: E402

WIDTH = 16
# Each takes two earlier values, a matrix of weights and a vector.
STEPS = {
    "product": lambda x, y, weight, vector: functional.linear(x, weight),
    "layer": lambda x, y, weight, vector: functional.linear(x, weight, vector),
    "swiglu": lambda x, y, weight, vector: functional.silu(x @ weight) * (x @ weight.T),
    "by a value": lambda x, y, weight, vector: x @ (y.flatten(0, 1).T @ y.flatten(0, 1) / 50),
    "add": lambda x, y, weight, vector: x + y,
    "multiply": lambda x, y, weight, vector: x * y.tanh(),
    "scale": lambda x, y, weight, vector: 1 - x * vector,
    "by rows": lambda x, y, weight, vector: x - y.mean(-1, keepdim=True),
    "by sequences": lambda x, y, weight, vector: x + y[:1],
    "gelu": lambda x, y, weight, vector: functional.gelu(x),
    "reshaped": lambda x, y, weight, vector: (x.reshape(-1, 4) + vector[:4]).relu().reshape(x.shape),
    "rms norm": lambda x, y, weight, vector: functional.rms_norm(x, [WIDTH], vector, 0.1) @ weight,
    "layer norm": lambda x, y, weight, vector: functional.layer_norm(x, [WIDTH], vector, vector, 0.1) @ weight,
}
STEP = st.tuples(st.sampled_from(sorted(STEPS)), *[st.sampled_from([1, 1, 1, 2, 3, 9])] * 2, st.booleans())


@given(st.lists(STEP, min_size=2, max_size=7), st.sampled_from([(1, 1), (2, 2), (3, 5)]), st.integers(0, 999))
def test_a_rewritten_graph_gives_the_same_values(steps, rows, seed):
    def function(x, weights, vectors):
        values, outputs = [x, x @ weights[-1]], []
        for (name, first, second, is_output), weight, vector in zip(steps, weights, vectors, strict=False):
            values.append(STEPS[name](*(values[max(-back, -len(values))] for back in (first, second)), weight, vector))
            outputs += values[-1:] * is_output
        return *outputs, values[-1]

    torch.manual_seed(seed)
    inputs = torch.randn(*rows, WIDTH), [torch.randn(WIDTH, WIDTH) / 4 for _ in range(8)], [*torch.randn(7, WIDTH)]
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
    module.graph.eliminate_dead_code()
    view_to_reshape(module)
    expected, chance = copy.deepcopy(module)(*inputs), random.Random(seed)
    fake_mode = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    with pytest.MonkeyPatch.context() as patch, V.set_fake_mode(fake_mode):
        patch.setattr(products.GraphProduct, "is_on_hopper", True)
        patch.setattr(fusion, "_is_one_step", lambda product: True)
        patch.setattr(fusion, "_gain", lambda launch: chance.uniform(0.01, 1) * len(launch.products) ** 2)
        assert all("taken" in line for line in fusion.fuse(module.graph))
    module.graph.lint()
    module.recompile()
    for result, value in zip(module(*inputs), expected, strict=True):
        torch.testing.assert_close(result, value, rtol=0, atol=1e-4 * max(float(value.abs().max()), 1))
