"""`grouped_matmul`: A's rows are divided into consecutive groups, and each group is multiplied by a B of its own.

This is the product in a mixture-of-experts layer. The caller's `offsets` give the row at which each group ends.

- `operation.py` checks the arrays and the offsets, and describes the product and the gradient of its weights.
- `lowering.py` adds rules for what no kernel takes: picked rows, a gate, and groups that must go one at a time.
- `torch_gradient.py` defines the PyTorch operators and their gradients.
"""
