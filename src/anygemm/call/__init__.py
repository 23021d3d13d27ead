"""The path that every call takes: find its plan in a cache, or make one, and run it."""
