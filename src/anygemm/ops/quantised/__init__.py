"""Weights of 4 to 8 bits: making them, importing them, and holding them on a device."""
