"""Lowerings that compute a product of wide types with narrower, quicker ones."""
