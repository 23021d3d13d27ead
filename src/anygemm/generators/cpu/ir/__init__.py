"""Helpers over llvmlite's IR builder: loops, vectors, element types and elementary functions."""
