"""The element-wise work after a product: recording the caller's function, giving it types, and differentiating it."""
