"""This package cuts a product into blocks, when its matrices or its workspace do not fit the memory that it may use.

- `budget.py` has the entry points, which work out the budget and shrink the blocks until they fit.
- `blocking.py` chooses the shape of a block and the order of the loops, by a cost model.
- `sources.py` describes where each array's part of a block lies, and how it is buffered.
- `loop.py` makes the loop that copies and multiplies the blocks.
- `epilogues.py` removes from an epilogue the types that the device lacks.
"""
