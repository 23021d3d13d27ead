"""Pickles of quantised weights name a function in this package, so its path never changes."""
