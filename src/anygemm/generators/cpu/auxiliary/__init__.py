"""The CPU's kernels that are not products. This module implements `generators.auxiliary.HostKernels`."""

from anygemm.generators.cpu.auxiliary.attention import attending
from anygemm.generators.cpu.auxiliary.quantised import decoding, gathering
from anygemm.generators.cpu.auxiliary.ranges import ranging
from anygemm.generators.cpu.auxiliary.records import summarising
from anygemm.generators.cpu.auxiliary.repeats import finding_repeats
from anygemm.generators.cpu.auxiliary.row_sums import summing_rows
from anygemm.generators.cpu.auxiliary.searches import measuring, most_selected, searching, selecting
from anygemm.generators.cpu.loops.rows import copying

__all__ = [
    "attending",
    "copying",
    "decoding",
    "finding_repeats",
    "gathering",
    "measuring",
    "most_selected",
    "ranging",
    "searching",
    "selecting",
    "summarising",
    "summing_rows",
]
