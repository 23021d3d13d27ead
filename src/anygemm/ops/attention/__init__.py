"""The forward pass of attention on the CPU, which `accelerate` runs for PyTorch. It is one auxiliary launch."""
