"""The main pass, which decides what becomes of each product in a graph, and rewrites those that should gain.

A launch's *gain* is the time of the kernels that it replaces, less its own. Every time is an estimate, and nothing is
run. Inductor's element-wise kernels are taken to move their bytes at the device's bandwidth. Its products are taken to
last a fixed multiple of ours, from the measurements in docs/speed/.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch._inductor import config
from torch.fx import Graph, Node

from anygemm.compiler import epilogues, graphs, launches, norms
from anygemm.compiler.graphs import CAST, RESHAPES, value
from anygemm.compiler.launches import FusedLaunch
from anygemm.compiler.products import GraphProduct, product_at
from anygemm.compiler.softmax import softmax_of
from anygemm.compiler.translation import Translator
from anygemm.epilogue.formula import Term
from anygemm.support import dtypes
from anygemm.takeover import rules

_MOST_NORMED_ROWS = 4
_MOST_MERGED = 4
_MOST_NODES = 64  # the most nodes after a product that are translated
# The time of Inductor's product over that of ours. Where the two are level, the figure is under 1, to leave a margin.
_ON_HOPPER = 0.96
_ON_HOPPER_IN_STEPS = 0.85  # where ours takes several launches, as when it splits K
_ON_A_CPU, _ON_A_CPU_WITH_SLOW_LIBRARIES = 0.85, 1.5
# The Python of one launch. A GPU overlaps it with other work, unless the model is bound by the host. So on a GPU it
# counts against a launch that leaves the host as many launches as before, and that no CUDA graph replays.
_CALL_SECONDS = 5e-6


def fuse(graph: Graph) -> list[str]:
    """Rewrites the graph. Returns a line for each product, which says what became of it."""
    found = {node: product for node in graph.nodes if (product := product_at(node))}
    lines = [f"{_outline(node)}: left, as {why}" for node, why in found.items() if isinstance(why, str)]
    groups = _sharing_a([each for each in found.values() if isinstance(each, GraphProduct)])
    for group in dict.fromkeys(groups.values()):
        _fold_norm(group)
    for product, group in groups.items():
        if product.node._erased:
            continue
        gain, launch = _best_launch([each for each in group if each.node >= product.node and not each.node._erased])
        if launch and (gain > 0 or product.is_ours or product.norm):
            lines += [f"{each}: {_description(launch)}" for each in launch.products]
            launch.write()
        else:
            lines.append(f"{product}: left, as no gain is expected")
    return lines


def _outline(node: Node) -> str:
    name, result = node.target.__name__.partition(".")[0], value(node)
    return f"{name} that gives {str(result.dtype).removeprefix('torch.')}{list(result.shape)}"


def _description(launch: FusedLaunch) -> str:
    first, fused = launch.first, []
    if first.norm:
        fused.append("the LayerNorm before it" if first.norm.is_centred else "the RMSNorm before it")
    if launch.is_merged:
        others = len(launch.products) - 1
        fused.append("its gate's other product" if launch.ending else f"{others} more of the same input")
    if steps := dict.fromkeys(term.op for term in launch.terms if term.inputs):
        fused.append(f"an epilogue of {', '.join(steps)}")
    fused += ["a cast"] * (launch.dtype != value(first.node).dtype) + ["a second result"] * len(launch.results[1:])
    fused += ["the sums of its softmax"] * bool(launch.softmax)
    return "taken" + (f", with {' and '.join(fused)}" if fused else "") + ", in padded rows" * launch.pads


def _sharing_a(products: Sequence[GraphProduct]) -> dict[GraphProduct, tuple[GraphProduct, ...]]:
    """Returns, for each product, all those that have the same A, apart from its shape."""

    def key(product: GraphProduct) -> Any:
        source = graphs.without(product.a, *RESHAPES)
        source = source.args[0] if source.target is CAST else source  # autocast makes a cast for each layer
        return source, value(product.a).dtype, str(product.k)

    groups: dict[Any, list[GraphProduct]] = {}
    for product in products:
        groups.setdefault(key(product), []).append(product)
    return {product: tuple(groups[key(product)]) for product in products}


def _fold_norm(group: Sequence[GraphProduct]) -> None:
    """If only these products need a norm's result, and their kernels can compute it, gives them its input instead."""
    first = group[0]
    if config.emulate_precision_casts or not (found := norms.norm_before(first.a)) or not _may_fold_norm(first):
        return
    (source, norm), nodes = found, [each.node for each in group]
    if any(reader not in nodes for reader, _ in graphs.readers(graphs.without(first.a, *RESHAPES))):
        return
    if graphs.has_barrier(source, group[-1].node) or not all(_is_one_step(replace(each, norm=norm)) for each in group):
        return
    for product in group:
        old, product.norm = product.a, norm
        rows = graphs.add(product.node, graphs.aten.reshape.default, source, list(value(old).shape))
        product.node.update_arg(product.a_position, rows)
        graphs.erase_if_unused(old)


def _may_fold_norm(product: GraphProduct) -> bool:
    return product.is_on_hopper and isinstance(product.m * product.k, int) and product.m <= _MOST_NORMED_ROWS


def _is_one_step(product: GraphProduct) -> bool:
    plain = _plain(product)
    return bool(plain and plain.estimate()[1] == 1)


def _with_epilogues(product: GraphProduct, most_nodes: int = _MOST_NODES) -> list[FusedLaunch]:
    """Returns every launch of the product alone."""
    translator = Translator({product: Term("sum")}, most_nodes, adds_bias=True)
    found = []
    for ending in epilogues.endings(translator, 2 if product.is_on_hopper else 1):
        terms, results, operands = translator.formula(ending.results)
        found.append(FusedLaunch((product,), ending, terms, results, tuple(operands)))
    return found


def _plain(product: GraphProduct) -> FusedLaunch | None:
    """Returns the launch that does just what the product's node does, or None if its bias has an unusual shape."""
    return next(iter(_with_epilogues(product, most_nodes=1)), None)


def _is_plain(launch: FusedLaunch) -> bool:
    return bool(launch.ending and launch.ending.results == (launch.first.node,))


def _replaced_seconds(product: GraphProduct) -> float:
    """Returns the expected time of a product as the graph now has it."""
    plain = _plain(product)
    seconds, steps = plain.estimate() if plain else (0, 1)
    if product.is_ours or product.norm:
        return seconds + _CALL_SECONDS * product.device.is_host
    if not product.device.is_host:
        return seconds * (_ON_HOPPER if steps == 1 else _ON_HOPPER_IN_STEPS)
    is_slow = rules.torch_cpu(product.extent, dtypes.parse(value(product.node).dtype)).is_taken
    return seconds * (_ON_A_CPU_WITH_SLOW_LIBRARIES if is_slow else _ON_A_CPU)


def _gain(launch: FusedLaunch) -> float:
    device, (seconds, steps), ending = launch.first.device, launch.estimate(), launch.ending
    if device.is_host and (plain := _plain(launch.first)):
        seconds = plain.estimate()[0]  # a CPU takes as long over the epilogue's arithmetic in Inductor's kernel
    if steps > 1 and (launch.is_merged or len(launch.results) > 1 or launch.softmax):
        return float("-inf")  # no kernel takes it whole
    is_one_for_one = not (launch.is_merged or launch.softmax or (ending and ending.ends_a_kernel))
    adds_to_host = device.is_host or (is_one_for_one and not launch.first.is_ours and not config.triton.cudagraphs)
    gain = sum(map(_replaced_seconds, launch.products)) - seconds - _CALL_SECONDS * adds_to_host
    if ending and not _is_plain(launch):
        gain += ending.saving / device.bandwidth + device.launch_seconds * (ending.ends_a_kernel and not device.is_host)
    if ending and launch.softmax:  # Inductor's pass over the logits runs at about half of the bandwidth
        gain += 2 * graphs.byte_count(ending.results[0]) / device.bandwidth - device.launch_seconds
    return gain - device.launch_seconds * bool(launch.is_merged and launch.first.bias)  # a launch joins the biases


def _best_alone(product: GraphProduct) -> tuple[float, FusedLaunch | None]:
    """Returns the best launch of one product, with its gain. Only the most promising epilogues are planned."""
    found = _with_epilogues(product)
    shortlist = list(filter(_is_plain, found))
    for count in () if config.emulate_precision_casts else (1, 2):
        if alike := [each for each in found if len(each.results) == count]:
            shortlist.append(max(alike, key=_promise))
    shortlist += filter(None, list(map(_with_softmax, shortlist)))
    return max(((_gain(each), each) for each in shortlist), key=lambda pair: pair[0], default=(0, None))


def _with_softmax(launch: FusedLaunch) -> FusedLaunch | None:
    product, ending = launch.first, launch.ending
    if not (ending and product.is_on_hopper and len(ending.results) == 1):
        return None
    if not graphs.are_equal(value(ending.results[0]).shape[-1], product.n) or launch.dtype.itemsize != 2:
        return None
    found = softmax_of(ending.results[0])
    return replace(launch, softmax=found) if found else None


def _promise(launch: FusedLaunch) -> tuple[int, int]:
    assert launch.ending
    return launch.ending.saving, -len(launch.terms)


def _best_launch(group: Sequence[GraphProduct]) -> tuple[float, FusedLaunch | None]:
    """Returns the best launch for the first of some products that share their A, with its gain."""
    best = _best_alone(group[0])
    alone, margin = best[0], 0.0
    for launch in _merged(group):
        # A gate's work could be the epilogue of either product, but not of both.
        rest = [_plain(each) if launch.ending else _best_alone(each)[1] for each in launch.products[1:]]
        gain, apart = _gain(launch), max(alone, 0) + sum(max(_gain(each), 0) for each in rest if each)
        if (advantage := gain - apart) > margin:
            best, margin = (gain, launch), advantage
    return best


def _merged(group: Sequence[GraphProduct]) -> Iterator[FusedLaunch]:
    """Yields the launches that do the first of some products together with others."""
    first = group[0]
    if not _may_merge(first, first):
        return
    others = [each for each in group[1:] if _may_merge(first, each)][: _MOST_MERGED - 1]
    for other in () if config.emulate_precision_casts else others:
        if other.n == first.n:
            yield from _gated(first, other)
    # Each result of a plain merge is a slice of one array.
    sliced = [each for each in (first, *others) if not graphs.has_fixed_strides(each.node, is_saved_too=True)]
    if sliced[1:] and sliced[0] is first:
        yield FusedLaunch(tuple(sliced))


def _may_merge(first: GraphProduct, other: GraphProduct) -> bool:
    if (
        not first.is_on_hopper
        or not isinstance(other.n, int)
        or other.n % 8
        or graphs.has_barrier(first.node, other.node)
    ):
        return False
    kinds = [
        (each.precision, bool(each.header), each.norm, each.bias and value(each.bias).dtype) for each in (first, other)
    ]
    is_bias_a_row = not other.bias or graphs.have_one_shape(value(other.bias).shape, (other.n,))
    are_ready = all(launches.is_hoistable(each, first.node) for each in (other.b, other.bias) if each)
    return kinds[0] == kinds[1] and is_bias_a_row and are_ready


def _gated(gate: GraphProduct, up: GraphProduct) -> Iterator[FusedLaunch]:
    """Yields the launch that stores only a function of two products, if there is one."""
    translator = Translator(
        {gate: Term("operand", detail=0), up: Term("operand", detail=1)}, _MOST_NODES, adds_bias=False
    )
    for ending in epilogues.endings(translator, 1):
        terms, _, operands = translator.formula(ending.results)
        if not operands and {gate.node, up.node} <= ending.chain:
            yield FusedLaunch((gate, up), ending, terms)
            return
