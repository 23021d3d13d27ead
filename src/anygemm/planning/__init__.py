"""From a call to its launches: choose a kernel, build the plan and remember it."""
