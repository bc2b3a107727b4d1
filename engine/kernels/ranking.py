"""The likeliest tokens of a distribution, with its log-sum-exp and entropy. numpy would need 2% of a token for this."""

import math
from typing import NamedTuple

import numpy as np

from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.compiler import Compiler
from llmtop.engine.kernels.codegen.flow import Variable, loop, repeat, strides, when
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import exp, fma, fold, maximum, padded
from llmtop.engine.kernels.codegen.values import F32, Pointer, Value, constant
from llmtop.engine.kernels.pool import Call

STEP = 32  # logits that one comparison can rule out
SUM_LANES = 16
LOWEST_SHIFTED_LOGIT = -60.0  # Lower ones add nothing to the sums, and are slow.


class Ranking(NamedTuple):
    """The likeliest tokens in order, and two figures of the whole distribution."""

    ids: list[int]
    logits: list[float]
    log_sum_exp: float
    entropy: float  # in nats


def rank_reference(logits: Floats, count: int) -> Ranking:
    ids = np.argsort(-logits, kind="stable")[:count]
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max()
        total = np.exp(shifted).sum()
        entropy = np.log(total) - np.exp(shifted) @ np.maximum(shifted, -100) / total
        return Ranking(ids.tolist(), logits[ids].tolist(), float(logits.max() + np.log(total)), float(entropy))


@kernel
def rank_logits(work: Work, ids: Pointer, best: Pointer, count: Value, sums: Pointer, *, size: int) -> None:
    """Find the `count` largest logits by insertion, and the two sums from which the entropy follows.

    `work.chunk` carries the address of the logits. `best[0]` is an infinite sentinel, which stops each insertion. With
    x as a logit less the largest, `sums` receives the sums of exp(x) and of x exp(x).
    """
    logits = Pointer.at(work.chunk, F32)
    for place in loop(1, count + 1):
        best[place], ids[place] = -math.inf, place - 1
    for start, lanes in strides(size, STEP):
        with when(fold((logits + start).load(lanes), maximum) > best[count]):
            for token in loop(start, start + lanes):
                with when(logits[token] > best[count]):
                    slot = Variable(count)
                    with repeat(lambda: best[slot.value - 1] < logits[token]):  # noqa: B023 (called at once)
                        best[slot.value] = best[slot.value - 1]
                        ids[slot.value] = ids[slot.value - 1]
                        slot.value -= 1
                    best[slot.value], ids[slot.value] = logits[token], token

    largest = best[1]
    total = Variable(constant(0, F32, SUM_LANES))
    moment = Variable(constant(0, F32, SUM_LANES))
    for start, lanes in strides(size, SUM_LANES):
        shifted = maximum((logits + start).load(lanes) - largest, LOWEST_SHIFTED_LOGIT)
        weights = padded(exp(shifted), SUM_LANES)
        total.value += weights
        moment.value = fma(weights, padded(shifted, SUM_LANES), moment.value)
    sums[0], sums[1] = fold(total.value), fold(moment.value)


class Ranker:
    """Finds the `count` likeliest tokens among `size` logits, on the calling thread."""

    def __init__(self, compiler: Compiler, size: int, count: int) -> None:
        count = min(count, size)
        self.ids = np.zeros(count + 1, np.int64)
        self.best = np.full(count + 1, np.inf, np.float32)
        self.sums = np.zeros(2, np.float32)
        self.call = Call(compiler, rank_logits(self.ids, self.best, count, self.sums, size=size))

    def __call__(self, logits: Floats) -> Ranking:
        self.call(logits.ctypes.data)
        total, moment = self.sums.tolist()
        best = self.best.tolist()[1:]
        if not total > 0:  # some logit is not finite
            return rank_reference(logits, len(best))
        return Ranking(self.ids.tolist()[1:], best, best[0] + math.log(total), math.log(total) - moment / total)
