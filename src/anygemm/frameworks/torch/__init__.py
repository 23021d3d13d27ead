"""What every operation needs of PyTorch. Importing this package does not import PyTorch."""
