"""The backend of `torch.compile(model, backend="anygemm")`. It rewrites a graph's products, and Inductor does the rest.

- backend.py is the entry point, which adds passes to Inductor.
- fusion.py is the main pass. It takes each product in turn, and decides what becomes of it.
- products.py recognises the products, and norms.py the norms before them.
- translation.py turns element-wise nodes into a formula, and epilogues.py chooses how many of them to fuse.
- softmax.py feeds a softmax or a cross-entropy from the product before it.
- launches.py describes one launch, estimates its time, and writes it into the graph.
- attention.py replaces attention on the CPU.
- operators.py defines the operators that the rewritten graph calls.
- graphs.py holds helpers for reading and writing graphs.
"""

from anygemm.frameworks.torch.autograd import require_supported_torch

require_supported_torch((2, 11), "its backend of torch.compile")
