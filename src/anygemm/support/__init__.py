"""Utilities that do not depend on matrix products: element types, sizes, errors, files, and safety across `fork`."""
