"""The operations. Each folder holds the description, the lowering and the gradient of one."""
