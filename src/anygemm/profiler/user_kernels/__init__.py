"""Runs a user's own kernel, so that the profiler can check it and time it as it does anygemm's.

    kernel.py       a kernel's file, with its settings: the defines, the block and the grid
    signatures.py   finds the entry point in the source, and binds its parameters by their names
    loaders/        compiles each kind of file, and launches it
    trial.py        runs a kernel on one case, inside guard borders, and says what is wrong with the result
    survey.py       chooses the cases for `anygemm check`, and draws conclusions from their trials
    worker.py       does all compiling and running in a second process, which may crash or hang

docs/reference/own-kernels.md gives the rules that users see.
"""
