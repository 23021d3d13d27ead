"""Data that is larger than a device's memory, than the host's, or than one machine."""
