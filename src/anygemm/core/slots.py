"""A *slot* is a position in the list of addresses that a launch is given. Plans name arrays by slot, and hold none.

The list starts with A, B and the result. The call's other arrays follow, such as a bias or the ends of groups, and the
buffers of the plan's workspace come last.
"""

A_SLOT, B_SLOT, OUT_SLOT, FIRST_OPERAND_SLOT = range(4)
