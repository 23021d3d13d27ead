"""The public functions that list devices and their kernels, and that move arrays to them."""

import contextlib
import copyreg
from typing import Any

from anygemm import frameworks
from anygemm.frameworks.array import Array, upload
from anygemm.generators.family import Device, Family
from anygemm.generators.registry import families
from anygemm.ops.quantised import weights
from anygemm.runtimes.registry import KINDS, runtime_for, runtimes_of
from anygemm.support.errors import UnavailableError


def devices() -> list[Device]:
    """The devices that can be used here. `str()` of each is its name for `device=`."""
    found: list[Device] = [runtime_for("cpu").device]
    for kind in KINDS[1:]:
        with contextlib.suppress(UnavailableError):
            found += [runtime.device for runtime in runtimes_of(kind)]
    return found


def kernels(device: str | Device = "cpu") -> list[Family[Any]]:
    """A device's kernels. `str()` of each is its name for `kernel=`."""
    return list(families(runtime_for(device).device))


def to_device(x: Any, device: str | Device) -> Any:
    """`x` on a device, where chains of products can stay. It is copied unless it is on that GPU already."""
    if isinstance(x, weights.Quantized):
        return weights.moved(x, runtime_for(device))
    runtime, array = runtime_for(device), frameworks.native(x, "x")
    if runtime.device.kind != "cpu" and frameworks.adapter_of(array).runtime(array) is runtime:
        return frameworks.as_array(array)
    return upload(runtime, frameworks.to_numpy(array))


def synchronize(device: str | Device = "cpu") -> None:
    """Waits until the device has done all the work queued on it."""
    runtime_for(device).synchronize()


copyreg.pickle(Array, lambda array: (to_device, (array.numpy(), array.device)))
