"""A function for Python, in generated code, that runs a product on the CPU from start to finish.

Python's interpreter would take longer to describe the arrays than NumPy does over a whole small product.
"""
