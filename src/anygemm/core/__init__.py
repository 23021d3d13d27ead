"""What is to be computed: types, views, the epilogue and the normalised problem. Knows no device."""
