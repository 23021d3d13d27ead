"""`gemm(..., reduce=op)`: reduces each row of a product to one value, without ever storing the whole product.

- `operation.py` checks the call, decides its types and describes its problem.
- `lowering.py` reduces each segment of a row to a record, and then combines the records. Searches use it too.
- `dask_graph.py` reduces a product of Dask arrays.
"""
