"""Plumbing that knows nothing of products: element types, sizes, errors, files, and safety across `fork`."""
