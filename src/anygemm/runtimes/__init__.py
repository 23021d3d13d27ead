"""One runtime for each kind of device: describe it, then compile, load, allocate, launch and time on it."""
