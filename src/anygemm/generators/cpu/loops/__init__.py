"""The cache-blocked loops around a micro-kernel, with the routines that pack operands and store results."""
