"""Quantised weights of 4 to 8 bits, which stand for the B of a product. `core/encoding.py` defines their layout.

- `formats.py` quantises float weights, and imports those of other libraries' formats.
- `layout.py` packs weights into the layout that kernels read, and decodes them again in NumPy.
- `weights.py` defines `Quantized`, the array that holds packed weights on a device.
- `lowering.py` adds the steps that a product needs when no kernel can read its weights as they stand.
"""
