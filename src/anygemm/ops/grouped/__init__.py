"""`grouped_matmul`: A's rows are divided into consecutive groups, and each group is multiplied by a B of its own.

This is the product in a mixture-of-experts layer. The caller's `offsets` give the row at which each group ends.

- `operation.py` checks the arrays and the offsets, and describes the problem.
- `lowering.py` adds a rule for host arrays whose groups do not all fit the memory budget at once.
- `torch_gradient.py` defines the PyTorch operators and their gradients.
"""
