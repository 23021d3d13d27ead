"""This package describes what is to be computed. It holds no data, and knows of no device.

Start with `problem.py` and `matrix.py`, which define what a kernel is asked to do. `normalise.py` makes a `Problem`
from the arrays of a call, and `rewrite.py` derives one problem from another.
"""
