"""The support for PyTorch that all the operations share. Importing this package does not import PyTorch."""
