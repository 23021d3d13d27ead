"""A *fused* product is what the `torch.compile` backend makes of one or more layers and the work around them.

- operation.py describes it.
- lowering.py takes apart whatever no kernel does in one launch.
"""
