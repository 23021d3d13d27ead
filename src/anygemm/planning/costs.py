"""The costs that lie between kernels, which lowerings add to the kernels' own estimates."""

from anygemm.generators.family import Device

# A GPU's estimates count its launches and its traffic. A CPU's leave out the launch, and the mapping of new pages.
_HOST_STEP_SECONDS, _HOST_BYTE_SECONDS = 25e-6, 0.25e-9
LEAST_GAIN = 1.1  # that a way through scratch must promise


def overhead(device: Device, launches: int, scratch_bytes: int) -> float:
    """The seconds that a device's estimates leave out."""
    return (launches * _HOST_STEP_SECONDS + scratch_bytes * _HOST_BYTE_SECONDS) * (device.is_host)
