"""Gives attention on the CPU to anygemm's kernel, by the same rule as `accelerate`."""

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


def replace(graph: Graph) -> list[str]:
    """Rewrites the graph. Returns a line for each attention, which says what became of it."""
    lines = []
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        given = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True).kwargs
        ruling = _ruling(node, **given)
        verdict = "taken" if ruling.is_taken else f"left ({ruling.reason})"
        lines.append(f"attention for {list(value(given['query']).shape)}: {verdict}")
        if ruling.is_taken:
            names = "query", "key", "value", "attn_mask", "is_causal", "scale"
            result = graphs.add(node, operators.attention, *map(given.get, names))
            for item in list(node.users):
                item.replace_all_uses_with(result)
                graph.erase_node(item)
            graph.erase_node(node)  # Inductor keeps an unused attention, as it may draw random numbers
    return lines


def _ruling(node: Node, query: Node, key: Node, attn_mask: Node | None, **others: Any) -> rules.Ruling:
    if any(user.target is not operator.getitem or (user.args[1] and user.users) for user in node.users):
        return rules.NEEDS_GRADIENT
    queries, mask, scale = value(query), attn_mask and value(attn_mask), others["scale"]
    (sequences, heads, rows, _), keys, depth = map(hint, queries.shape), hint(value(key).shape[2]), queries.shape[3]
    is_known = all((sequences, heads, rows, keys)) and isinstance(depth, int) and isinstance(scale, float | None)
    if not (is_known and 2 <= depth <= MOST_DEPTH and has_usual_settings(queries, mask, others["dropout_p"], scale)):
        return rules.UNUSUAL
    return rules.torch_attention(rules.Extent(sequences * heads, rows, keys, depth), dtypes.parse(queries.dtype))
