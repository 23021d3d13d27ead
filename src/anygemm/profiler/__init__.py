"""Checks, times, compares, tunes and plots kernels. Its stable interface is the command line."""
