"""A layer of experts: each token goes through a few of many small networks, and their results are added up.

A *choice* is one expert of one token. With `top` choices for each token, choice `t * top + j` is token t's j-th. The
layer sorts the choices by expert, so that each of its two products is a grouped one with a *row* for each choice:

    tokens --pick--> rows --product, gate--> --product--> results of the rows --weighted sums--> results of the tokens

- `operation.py` has the two operations that are not grouped products: the sort, and the sums of picked rows.
- `layer.py` runs those and the products, with no gradient.
- `torch_gradient.py` makes the sort and the sums visible to PyTorch's autograd and compiler.
"""
