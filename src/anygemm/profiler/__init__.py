"""The profiler checks, times, compares, tunes and plots kernels. Its stable interface is the command line.

These terms are used throughout the package:

case      one benchmark problem: sizes, types, layouts and epilogue (`cases.py`)
sweep     the set of cases that a command's options describe (`sweep.py`)
peer      another library that anygemm is timed against, such as NumPy or cuBLASLt (`peers/`)
provider  anygemm, a user's own kernel (`user_kernels/`), or a peer
route     one way for a provider to compute a case (`peers/routes.py`)
pool      the copies of one operand on a device (`pools.py`)
turn      the number of a call in a timed series, which selects a copy from each pool
round     one timed series of calls; providers alternate, and each reports its median round (`timing.py`)
spread    the interquartile range of the rounds' times, divided by their median
row       the outcome of one kernel or peer on one case (`results.py`)
ratio     anygemm's speed divided by the fastest peer's

`measure.py` ties these together, and is the place to start reading.
"""
