"""`anygemm export` writes a product's kernels, with the host code that launches them, for use without Python.

    targets.py    turns a target's name into a device, which need not be present
    product.py    plans a case on that device, and lists its arrays and launches
    pruning.py    removes what a GPU kernel's source does not use
    example.py    makes the data with which an example checks its product
    cpu.py, cuda.py, opencl.py, webgpu.py, page.py    each renders one kind of target, from `templates/`
    files.py      chooses among those, and writes their files

The plan is the one that a call from Python gets on the same device, so the speed and the bits are the same too.
"""
