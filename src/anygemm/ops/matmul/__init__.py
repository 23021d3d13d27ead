"""The operation of `matmul` and `gemm`: a batch of products, with an epilogue. The other operations build on it.

- operation.py defines `Matmul`, and hands calls with Dask arrays or JAX tracers to the modules below.
- arguments.py turns `gemm`'s arguments into a `Call`, its arrays and its scalars.
- packing.py implements `pack`, which lays B out once for many products.
- dask_graph.py builds the graph for a product of Dask arrays, and dask_tasks.py holds what its tasks run.
- jax_gradient.py runs products inside JAX's transformations, and gives their gradients.
- torch/ holds the PyTorch operators and their gradients.
"""
