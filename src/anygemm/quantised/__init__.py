"""Stored pickles of quantised weights name a function in this package, so its path must never change."""
