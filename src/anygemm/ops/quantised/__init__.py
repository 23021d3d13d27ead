"""Quantised weights of 2 to 8 bits, which stand for the B of a product. `core/encoding.py` defines their layout.

- `rounding.py` quantises float weights. `gguf_types.py` and `formats.py` import those of other libraries.
- `encoded.py` defines the intermediate form that those three give.
- `layout.py` packs that form into the layout that kernels read, and decodes it again.
- `either_library.py` lets rounding and packing run in NumPy on the host, or in PyTorch on a GPU.
- `weights.py` defines `Quantized`, the array that holds packed weights on a device.
- `stored.py` describes packed weights for saving.
- `lowering.py` adds the steps that a product needs when no kernel can read its weights as they stand.
"""
