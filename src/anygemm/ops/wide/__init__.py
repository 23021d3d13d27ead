"""Lowerings that compute a product of wide types with products of narrower, quicker ones.

- `byte_planes.py` runs products of wide integers, and float64 ones with `precision="split"`, on CUDA's int8 tensor
  cores.
- `narrowing.py` scans the integers of a CPU's product at each call, and uses a narrower type if that is still exact.
- `special_values.py` likewise scans the operands of a semiring's product, and takes a quicker step if they allow it.
- `modular.py` computes a product modulo any number from products of bytes.
"""
