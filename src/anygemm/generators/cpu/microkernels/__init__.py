"""The innermost kernels. Each keeps an MR x NR tile of accumulators in registers while it runs along K."""
