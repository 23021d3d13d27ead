"""The operations, and the lowerings that turn their problems into the steps of a `Program`.

`matmul/`, `einsum/`, `grouped/`, `experts/`, `reduce/`, `search/`, `fused/` and `attention/` each hold one kind of
`Operation`: its checks, any lowering of its own, and its support for autograd or Dask. The rest serves several:

- `rules.py` is the list of rules by which most problems are lowered.
- `alternatives.py` chooses between a direct product and a quicker route through scratch memory.
- `gates.py` applies a gate in a launch of its own, where no kernel fuses it.
- `quantised/` makes and imports quantised weights, and decodes them where no kernel can read them.
- `wide/` computes products of wide types with narrower, quicker ones.
"""
