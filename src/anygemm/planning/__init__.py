"""From a problem to its steps: choose a kernel, lower the problem, and remember the plan."""
