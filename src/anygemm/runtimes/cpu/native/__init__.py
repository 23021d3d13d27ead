"""Generated machine code that Python calls directly, for calls so short that the interpreter would dominate them.

Python would take longer to describe the arrays than NumPy takes over a whole small product. So `call.py` generates a
function that runs a product from start to finish, or queues it on a GPU, with the help of `arrays.py`, `shapes.py` and
`python.py`. Separately, `gate.py` generates the code that intercepts calls of NumPy's own functions.
"""
