"""Prints a shapes file for `anygemm bench --shapes`: sizes from 16 to 10,000, log-uniform, in any layout."""

import argparse
import math
import random

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--multiple", type=int, default=1, help="round each size to a multiple of this")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

generator = random.Random(options.seed)
print("m,n,k,a_layout,b_layout")
for _ in range(options.count):
    sizes = (math.exp(generator.uniform(math.log(16), math.log(10_000))) for _ in "mnk")
    layouts = generator.choices(("row", "col"), k=2)
    print(*(round(size / options.multiple) * options.multiple for size in sizes), *layouts, sep=",")
