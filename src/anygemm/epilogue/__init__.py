"""The epilogue is the element-wise work after a product: scaling, a bias, an activation or the caller's function.

An epilogue passes through these modules in order:

    tracing.py         records `gemm`'s arguments and the caller's function as an untyped `Formula` (formula.py)
    typed_formula.py   gives the formula its types, using builder.py, composites.py and trigonometry.py
    expression.py      holds the outcome, a typed `Expression`, which each kernel generator prints as code

derivatives.py differentiates a formula, and fingerprints.py decides when a function need not be traced again.
"""
