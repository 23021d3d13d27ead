"""A family takes a feature only by listing it."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.core import rewrite
from anygemm.core.algebra import Algebra
from anygemm.core.encoding import Coded, Coding, Panels
from anygemm.core.features import Feature
from anygemm.core.gate import Gate
from anygemm.core.matrix import Groups, Matrix, Run
from anygemm.core.norm import Norm
from anygemm.core.problem import ROWS, Problem
from anygemm.core.reduction import Reduction
from anygemm.epilogue.expression import Expression
from anygemm.generators.family import Family, NoConfig
from anygemm.runtimes.runtime import shifted
from anygemm.support.dtypes import COMPLEX64, FLOAT32, INT32
from anygemm.support.errors import UnsupportedError

A, B, OUT = (Matrix.dense(slot, FLOAT32, (1, 1, 32, 32)) for slot in range(3))
PLAIN = Problem(A, B, OUT, FLOAT32, Expression.plain(FLOAT32))
GROUPED = replace(PLAIN, b=replace(B, groups=Groups(2, Matrix.dense(3, INT32, (1, 1, 1, 2)), 4096)))
PROBLEMS = {
    Feature.GROUPS: GROUPED,
    Feature.SOME_GROUPS: rewrite.along(GROUPED, ROWS, 16, 16),
    Feature.GROUPS_OF_K: replace(PLAIN, depth_ends=Matrix.dense(3, INT32, (1, 1, 1, 1))),
    Feature.PICKS: replace(PLAIN, a=replace(A, picks=Matrix.dense(3, INT32, (1, 1, 1, 32)))),
    Feature.GATE: replace(PLAIN, out=replace(OUT, gate=Gate("silu"))),
    Feature.PARTS: replace(PLAIN, b_parts=(replace(B, shape=(1, 1, 32, 16)),) * 2),
    Feature.SECOND_RESULT: replace(PLAIN, operands=(replace(OUT, slot=3),), second_epilogue=PLAIN.epilogue),
    Feature.RECORDS: replace(PLAIN, records=OUT.reduced(Reduction("logsumexp", 64))),
    Feature.NORM: replace(PLAIN, norm=Norm(False, 1e-5)),
    Feature.ENCODED_A: replace(PLAIN, a=replace(A, encoding=Panels(16, 1, False))),
    Feature.PANELS: replace(PLAIN, b=replace(B, encoding=Panels(16, 1, False))),
    Feature.CODES: replace(PLAIN, b=replace(B, encoding=Coded(Coding(4, 32, FLOAT32), 32))),
    Feature.REDUCTION: replace(PLAIN, out=OUT.reduced(Reduction("max", 16))),
    Feature.MARKS: replace(PLAIN, marks=Matrix.dense(3, INT32, (1, 1, 1, 1))),
    Feature.SCATTER: replace(PLAIN, a=replace(A, scatter=((Run(32, 128),), (Run(8, 4), Run(4, 4096))))),
    Feature.BATCH_INVARIANCE: replace(PLAIN, batch_invariant=True),
    Feature.NO_DEPTH: rewrite.epilogue_only(PLAIN),
    Feature.COMPLEX: replace(PLAIN, out=Matrix.dense(2, COMPLEX64, OUT.shape)),
    Feature.SYMMETRY: replace(PLAIN, is_gram=True),
    Feature.ALGEBRA: replace(PLAIN, algebra=Algebra("add", "minimum")),
    Feature.COMMON_BITS: replace(PLAIN, algebra=Algebra("common_bits")),
    Feature.SQUARES: replace(PLAIN, fills_squares=True),
    Feature.MODULUS: replace(PLAIN, algebra=Algebra(modulus=7)),
    Feature.LOOSE_ELEMENTS: replace(PLAIN, a=A.shifted(2)),
}


class Newcomer(Family[NoConfig]):
    name = "newcomer"
    configs = estimate = emit = None


@pytest.mark.parametrize("feature", Feature)
def test_a_feature_is_refused_until_it_is_listed(feature):
    family = Newcomer()
    assert family.refusal(PLAIN) is None
    family.features = set(Feature) - {feature}
    assert family.refusal(PROBLEMS[feature]) == f"it does not take {feature.value}"
    family.features = set(Feature)
    assert family.refusal(PROBLEMS[feature]) is None


def test_a_gpu_refuses_unaligned_elements(gpu):
    x = ag.to_device(np.ones((5, 4), "f4"), gpu)
    unaligned = ag.Array(x._runtime, x, shifted(x._address, 2), replace(x._view, shape=(4, 4), alignment=2))
    with pytest.raises(UnsupportedError, match="unaligned"):
        ag.matmul(x, unaligned)
