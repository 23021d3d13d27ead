"""`einsum`, `tensordot` and `dot`: products over any number of axes.

An einsum is split into products of two operands each, and each of those is one call of the `Einsum` operation.

- `subscripts.py` parses the notation, and checks the operands' sizes.
- `pairing.py` decides which operands are multiplied in which order.
- `pairwise.py` runs those products in turn. It is the entry point.
- `operation.py` defines `Einsum`, which normalises one product to a `Contraction`.
- `contraction.py` defines `Contraction`, and lists the ways to arrange its axes as the batch, M, N and K of a problem.
- `lowering.py` picks the quickest arrangement, and decides whether to copy an operand or the result.
- `rearranging.py` expresses one product as reshapes and a matmul, for a library that is tracing the call.
- `torch_gradient.py` makes an einsum visible to PyTorch's autograd and compiler.
"""
