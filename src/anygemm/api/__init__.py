"""The signatures and documentation of the public functions and of `Plan`. `anygemm.ops` does the work."""

from anygemm.api.devices import to_device  # noqa: F401  (stored pickles of an Array name `anygemm.api.to_device`)
from anygemm.quantised import weights as _pickling  # noqa: F401  (tells `pickle` how to save a Quantized)
