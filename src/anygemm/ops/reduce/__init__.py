"""A product whose rows are reduced to one value each, and never stored."""
