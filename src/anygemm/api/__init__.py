"""The public functions and `Plan`: their signatures and documentation. `anygemm.ops` does the work."""

from anygemm.api.devices import to_device  # noqa: F401  (stored pickles of an Array name `anygemm.api.to_device`)
from anygemm.quantised import weights as _pickling  # noqa: F401  (it tells `pickle` how to save a Quantized)
