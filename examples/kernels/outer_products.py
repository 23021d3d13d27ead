"""A @ B as a sum of outer products, in NumPy: anygemm check outer_products.py:multiply"""

import numpy as np


def multiply(a, b):
    c = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    for column, row in zip(a.T, b, strict=True):
        c += np.outer(column, row)
    return c
