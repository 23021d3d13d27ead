"""The public functions that list devices and their kernels, and that move arrays to them."""

import contextlib
import copyreg
from typing import Any, overload

from anygemm import frameworks
from anygemm.frameworks.array import Array, upload
from anygemm.generators.family import Device, Family
from anygemm.ops.quantised import weights
from anygemm.runtimes.registry import KINDS, runtime_for, runtimes_of
from anygemm.support.errors import UnavailableError
from anygemm.support.fork_safety import preparation


def devices() -> list[Device]:
    """Lists the devices that can be used on this machine.

    A kind of device whose driver or optional package is missing is left out, without an error.

    Returns:
        The devices, with the CPU first. Each can be passed as `device=`, and `str()` of it is its name, such as
        "cuda:0".

    Example:
        >>> str(ag.devices()[0])
        'cpu'
    """
    found: list[Device] = [runtime_for("cpu").device]
    for kind in KINDS[1:]:
        with contextlib.suppress(UnavailableError):
            found += [runtime.device for runtime in runtimes_of(kind)]
    return found


def kernels(device: str | Device = "cpu") -> list[Family[Any]]:
    """Lists the kernels that a device can run.

    Args:
        device: A name such as "cpu" or "cuda:1", or an item of `devices()`.

    Returns:
        The kernels. Each can be passed as `kernel=`, and `str()` of it is its name. docs/reference/api.md says which
        names are stable between releases.

    Raises:
        ValueError: The device is unknown or not available. The message says what to install.

    Example:
        >>> "cpu.blocked" in map(str, ag.kernels())
        True
    """
    with preparation():
        from anygemm.generators.registry import families
    return list(families(runtime_for(device).device))


@overload
def to_device(x: weights.Quantized, device: str | Device) -> weights.Quantized: ...
@overload
def to_device(x: Any, device: str | Device) -> Array: ...


def to_device(x: Any, device: str | Device) -> Array | weights.Quantized:
    """Puts an array on a device, so that a chain of products can run there without copies to and from the host.

    Args:
        x: An array or an array-like, or a `Quantized`. A `Packed` cannot be moved: move the original, and pack that.
        device: A name such as "cpu" or "cuda:1", or an item of `devices()`.

    Returns:
        An `Array`, which is a copy unless `x` is on that GPU already, in which case it shares the memory of `x`.
        For a `Quantized`, a `Quantized` on the device.

    Raises:
        ValueError: The device is unknown or not available. The message says what to install.
        TypeError: `x` has a type that no kernel reads, such as `object`.

    Example:
        >>> x = ag.to_device([[1, 2], [3, 4]], "cpu")
        >>> (x @ x @ x).numpy().tolist()
        [[37, 54], [81, 118]]
    """
    if isinstance(x, weights.Quantized):
        return weights.moved(x, runtime_for(device))
    runtime, array = runtime_for(device), frameworks.native(x, "x")
    if runtime.device.kind != "cpu" and frameworks.adapter_of(array).runtime(array) is runtime:
        return frameworks.as_array(array)
    return upload(runtime, frameworks.to_numpy(array))


def synchronize(device: str | Device = "cpu") -> None:
    """Waits until a device has finished all the work that is queued on it.

    A product of arrays on a GPU returns once its work is queued, so call this before you read a clock. `Array.numpy`
    waits by itself.

    Args:
        device: A name such as "cpu" or "cuda:1", or an item of `devices()`.

    Raises:
        ValueError: The device is unknown or not available. The message says what to install.

    Example:
        >>> x = ag.to_device(np.eye(2), "cpu")
        >>> y = x @ x
        >>> ag.synchronize(y.device)
    """
    runtime_for(device).synchronize()


# An Array is pickled as a NumPy array and the name of the device to put it back on.
copyreg.pickle(Array, lambda array: (to_device, (array.numpy(), array.device)))
