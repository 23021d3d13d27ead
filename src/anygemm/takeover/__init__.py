"""`anygemm.accelerate`: takes over NumPy's and PyTorch's own products, where a rule expects a gain."""
