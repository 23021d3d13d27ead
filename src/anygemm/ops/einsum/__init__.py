"""`einsum`, `tensordot` and `dot`: products over any number of axes."""
