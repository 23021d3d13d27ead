"""This package has the tools with which a problem is *lowered*, that is, turned into a list of steps that can run.

- `program.py` has `Program`, the list to which lowerings add steps.
- `steps.py` has the kinds of step: launches, transfers, waits and loops.
- `rules.py` has `Rule`, the unit of a lowering.
- `choice.py` chooses a kernel, by the families' estimates or from the measurements that `tuning.py` stores.
- `costs.py` has the costs that kernels' own estimates leave out.
- `blocks/` cuts a product into blocks that fit in memory, which `movers.py` copies to and from a device.
"""
