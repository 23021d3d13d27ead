"""Products larger than a device's memory, than the host's, or than one machine."""

from anygemm.scaling.executors import blocked_executor

__all__ = ["blocked_executor"]
