"""Implements `anygemm.accelerate`, which takes over other libraries' calls where a rule expects a gain.

A call is *taken* if anygemm runs it, and *left* if it stays with its library.

- switch.py turns the takeover on and off, once readiness.py has imported all that a product needs.
- numpy_hooks.py and torch_hooks.py intercept each library's products.
- numpy_calls.py and torch_calls.py check a product, put it to the rules in rules.py, and run it if it is taken.
- blas.py runs a float product in place of OpenBLAS.
- ranges.py tells whether a product of NumPy's arrays could overflow or underflow.
- functions.py intercepts Python functions, for scipy_hooks.py, sklearn_hooks.py and torch_functions.py. Those take
  distances and neighbours, by way of distances.py, and the last also takes attention.
- workers.py passes the takeover on to worker processes.
- tally.py counts and times the calls for the report.
"""
