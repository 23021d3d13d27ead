"""The products as PyTorch operators, for the calls that it has to cast, differentiate or compile."""
