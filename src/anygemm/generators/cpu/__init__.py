"""The CPU's kernels, generated as LLVM IR. Importing this package, or `isa`, does not load LLVM."""
