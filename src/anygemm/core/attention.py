"""Describes attention, softmax(scale * Q @ K.T + mask) @ V, in the form in which its kernel receives it."""

from typing import NamedTuple

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem

MOST_DEPTH = 512  # the most elements in a query, so that a task's blocks fit its thread's scratch


class AttentionProblem(NamedTuple):
    """The outer batch axis of each matrix counts the sequences, and the inner one the heads.

    Queries, keys, values and the result's rows are contiguous, and all have the same length.
    """

    scores: Problem  # Q @ K.T. Its `out` has only a shape, as the scores are never stored.
    v: Matrix
    out: Matrix
    log_totals: Matrix  # a float32 for each query: the logarithm of the sum of the exponentials of its scores
    mask: Matrix | None  # is added to the scaled scores
    scale: float
    is_causal: bool  # whether query i sees only the keys up to i
    group: int  # head h of Q goes with head h // group of K and V
