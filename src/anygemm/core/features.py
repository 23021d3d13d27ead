"""A *feature* is something that a problem may ask of a kernel, beyond a plain strided product of real numbers."""

from enum import Enum


class Feature(Enum):
    """Each kernel family lists the features that it implements, and refuses a problem that has any other.

    A new feature is therefore refused until some family takes it on. The values are the words used in the refusal.
    """

    GROUPS = "grouped products"
    SOME_GROUPS = "a part of a grouped product"
    GROUPS_OF_K = "a batch whose products each sum their own range of K"
    PICKS = "an A whose rows are picked by a list"
    GATE = "a result that is gated"
    PARTS = "a B whose columns lie in several arrays"
    SECOND_RESULT = "a second result"
    RECORDS = "a result that is both stored and reduced"
    NORM = "an A whose rows are normalised as they are read"
    ENCODED_A = "an A that is packed or quantised"
    PANELS = "a B that was packed for the CPU"
    CODES = "quantised weights"
    REDUCTION = "a result that is reduced"
    MARKS = "a result of which only the marked squares are wanted"
    SCATTER = "rows or columns that are several axes of an array"
    BATCH_INVARIANCE = "batch-invariant products"
    NO_DEPTH = "a K of 0"
    COMPLEX = "complex numbers"
    SYMMETRY = "a result that must be exactly symmetric"
    ALGEBRA = "a product whose terms are not multiplied and added"
    COMMON_BITS = "a count of the bits that two rows have in common"
    SQUARES = "summing the squares of B's columns on the way"
    MODULUS = "a modulus"
    LOOSE_ELEMENTS = "elements that are unaligned or in the other byte order"
