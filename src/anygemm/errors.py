"""The two failures that callers inside the package tell apart from a plain bad argument."""


class UnsupportedError(ValueError, TypeError):
    """The call is well formed, but the device or the kernel asked for cannot take its types or its shape."""


class UnavailableError(ValueError, RuntimeError):
    """The device asked for needs a driver or an extra that is missing. The message says what to install."""
