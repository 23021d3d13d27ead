"""Defines `backend`, which PyTorch finds by its entry point. It is Inductor, with passes of ours added."""

import functools
import hashlib
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from anygemm.compiler import attention, fusion, products
from anygemm.runtimes.registry import runtime_for

EXPLAIN = "anygemm.explain"  # the option that prints what was fused, and why the rest was not


@functools.cache
def _fingerprint() -> str:
    """Stands for all that the passes' decisions depend on, in the keys of Inductor's cache: our code, and the CPU."""
    digest = hashlib.sha256(repr(runtime_for("cpu").device).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _Pass(CustomGraphPass):
    """Runs the user's own passes, if there are any at the same point, and then one of ours."""

    def __init__(self, ours: Callable[[Graph], None], users: Any, is_cacheable: bool) -> None:
        self.ours, self.is_cacheable = ours, is_cacheable
        self.users = list(users) if isinstance(users, list | tuple) else [users] * (users is not None)

    def __call__(self, graph: Graph) -> None:
        for each in (*self.users, self.ours):
            each(graph)

    def uuid(self) -> str | None:
        """Returns the pass's part of a cache key, or None if the graph must not be cached."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.users]
        return repr([_fingerprint(), *keys]) if self.is_cacheable and all(keys) else None


def _rewrite(graph: Graph, explains: bool) -> None:
    lines = [*fusion.fuse(graph), *attention.replace(graph)]
    if explains:
        print(f"anygemm: a graph with {len(lines)} products", file=sys.stderr)
        for line, count in Counter(lines).items():
            print(f"{count:5} x {line}", file=sys.stderr)


class Backend:
    """Compiles a graph. `mode` and `options` are those of `torch.compile`, and `options` may also hold `EXPLAIN`."""

    __name__ = "anygemm"

    def __init__(self) -> None:
        self._inductors: list[Any] = []

    def __call__(
        self, graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
    ) -> Any:
        options = dict(options or {})
        explains = bool(options.pop(EXPLAIN, False))
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)  # this checks the mode and the options
        passes: dict[str, Callable[[Graph], None]] = {
            "joint_custom_pre_pass": products.claim_before_padding,
            "post_grad_custom_pre_pass": functools.partial(_rewrite, explains=explains),
        }
        for name, ours in passes.items():
            inductor.config[name] = _Pass(ours, inductor.config.get(name, getattr(config, name)), not explains)
        if inductor.config.get("triton.cudagraphs", config.triton.cudagraphs):
            self._inductors = [inductor]
        return inductor(graph, inputs)

    def reset(self) -> None:
        """Frees Inductor's CUDA graphs. `torch.compiler.reset` calls this."""
        while self._inductors:
            self._inductors.pop().reset()


backend = Backend()
