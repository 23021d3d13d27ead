"""The micro-kernels: the innermost loops, which multiply a few rows of A by a block of B.

`outer.py` is the general one, and `amx.py` does the same job with Intel's tile registers. `dot.py` and `axpy.py` are
for an A with very few rows. Each takes an `outer.Strip` as its one argument. `arithmetic.py` chooses the multiply-add
instruction.
"""
