"""`grouped_matmul`: each run of A's rows is multiplied by a B of its own, as in a mixture of experts."""
