"""A function for Python, in generated code, that runs a product from start to finish, or queues it on a GPU.

Python's interpreter would take longer to describe the arrays than NumPy does over a whole small product.
"""
