"""The CPU's kernel families. Each chooses a micro-kernel and block sizes, and estimates its time."""
