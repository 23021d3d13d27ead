"""`nearest` and `distances`: compare each row of x, a *query*, with each row of y, by way of the product x @ y.T.

- `operation.py` checks the arrays and describes that product as a problem.
- `metrics.py` has the formulas that turn a product into a distance, and the bounds on their errors.
- `direct_sums.py` has the metrics that a product in another algebra sums directly.
- `traits.py` samples the rows, to choose a route for difficult data.
- `preparing.py` adds the steps that come before the product.
- `lowering.py` adds the product, and the launches that recompute directly whatever the product leaves in doubt.
- `running.py` runs a search on arrays of any library.
- `dask_graph.py` builds the graph of a search of Dask arrays.
"""
