"""Gives attention on the CPU to anygemm's kernel, by the rule of `accelerate`, and spares grouped heads their copies.

In grouped-query attention, several heads of queries share one head of keys and values. With a mask, transformers copies
the whole cache for each of them in every step. Both PyTorch's kernel and ours can read the shared heads instead.
"""

import operator
from typing import Any

from torch.fx import Graph, Node
from torch.fx.operator_schemas import normalize_function

from anygemm.compiler import graphs, operators
from anygemm.compiler.graphs import aten, hint, value
from anygemm.core.attention import MOST_DEPTH
from anygemm.support import dtypes
from anygemm.takeover import rules
from anygemm.takeover.torch_functions import has_usual_settings

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ARGUMENTS = "query", "key", "value", "attn_mask", "is_causal", "scale"
_STACKED = "with each group's queries stacked"


def replace(graph: Graph) -> list[str]:
    """Rewrites the graph. Returns a line for each attention, which says what became of it."""
    lines = []
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        given = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True).kwargs
        shape, changes = list(value(given["query"]).shape), []
        if any(user.target is not operator.getitem or (user.args[1] and user.users) for user in node.users):
            lines.append(f"attention for {shape}: left ({rules.NEEDS_GRADIENT.reason})")
            continue
        if not given["dropout_p"]:
            changes = [text for change, text in _CHANGES if change(node, given)]
        ruling = _ruling(is_stacked=_STACKED in changes, **given)
        verdict = "taken" if ruling.is_taken else f"left ({ruling.reason})"
        lines.append(", ".join([f"attention for {shape}: {verdict}", *changes]))
        if ruling.is_taken or changes:
            _write(node, given, ruling.is_taken, _STACKED in changes)
    return lines


def _write(node: Node, given: dict[str, Any], is_ours: bool, is_stacked: bool) -> None:
    """Replaces an attention by one with the arguments `given`."""
    query, key, values, mask, is_causal, scale = map(given.get, _ARGUMENTS)
    if is_ours:
        result = graphs.add(node, operators.attention, query, key, values, mask, is_causal, scale)
    else:
        both = graphs.add(node, _ATTENTION, query, key, values, 0.0, is_causal, attn_mask=mask, scale=scale)
        result = graphs.add(node, operator.getitem, both, 0)
    if is_stacked:
        sequences, depth = (graphs.size_of(node, query, axis) for axis in (0, 3))
        result = graphs.add(node, aten.reshape.default, result, [sequences, -1, 1, depth])
    for item in list(node.users):
        item.replace_all_uses_with(result)
        node.graph.erase_node(item)
    inputs = node.all_input_nodes
    node.graph.erase_node(node)  # Inductor keeps an unused attention, as it may draw random numbers
    for each in inputs:
        graphs.erase_if_unused(each)


def _share_heads(node: Node, given: dict[str, Any]) -> bool:
    """Replaces keys and values whose heads were repeated by the originals. Returns whether it did."""
    key, values = (_before_repeating(given[name]) for name in ("key", "value"))
    if not (key and values and graphs.have_one_shape(value(key).shape, value(values).shape)):
        return False
    if graphs.has_barrier(min(key, values), node) or value(key).stride(-1) != 1 or value(values).stride(-1) != 1:
        return False
    given["key"], given["value"] = (graphs.add(node, aten.select.int, each, 2, 0) for each in (key, values))
    return True


def _before_repeating(repeated: Node) -> Node | None:
    """If a node repeats each head several times in a row, returns its source: (sequences, heads, 1, tokens, depth)."""
    expanded = graphs.without(repeated, *graphs.RESHAPES, aten.clone.default)
    if expanded.target is not aten.expand.default or value(expanded).ndim != 5:
        return None
    source, (sequences, heads, copies, *rest) = expanded.args[0], value(expanded).shape
    is_repeated = graphs.have_one_shape(value(repeated).shape, (sequences, heads * copies, *rest))
    return source if is_repeated and graphs.have_one_shape(value(source).shape, (sequences, heads, 1, *rest)) else None


def _stack_queries(node: Node, given: dict[str, Any]) -> bool:
    """For one token, makes the queries that share their keys the rows of one head. Returns whether it did."""
    query, mask = given["query"], given["attn_mask"]
    (_, heads, tokens, _), shared = value(query).shape, value(given["key"]).shape[1]
    is_one_mask = not mask or all(graphs.are_equal(size, 1) for size in value(mask).shape[-3:-1])
    if given["is_causal"] or not (is_one_mask and graphs.are_equal(tokens, 1) and hint(heads) != hint(shared)):
        return False
    sizes = [graphs.size_of(node, query, 0), graphs.size_of(node, given["key"], 1), -1, graphs.size_of(node, query, 3)]
    given["query"] = graphs.add(node, aten.reshape.default, query, sizes)
    return True


_CHANGES = ((_share_heads, "with no copies of shared heads"), (_stack_queries, _STACKED))


def _ruling(query: Node, key: Node, attn_mask: Node | None, is_stacked: bool, **others: Any) -> rules.Ruling:
    queries, mask, scale = value(query), attn_mask and value(attn_mask), others["scale"]
    (sequences, heads, rows, _), keys, depth = map(hint, queries.shape), hint(value(key).shape[2]), queries.shape[3]
    is_known = all((sequences, heads, rows, keys)) and isinstance(depth, int) and isinstance(scale, float | None)
    if not (is_known and 2 <= depth <= MOST_DEPTH and has_usual_settings(queries, mask, others["dropout_p"], scale)):
        return rules.UNUSUAL
    extent = rules.Extent(sequences * heads, rows, keys, depth)
    return rules.torch_attention(extent, dtypes.parse(queries.dtype), is_stacked)
