"""Divides the time of matrix products into what each call costs, and what grows with the weights of each type."""

from collections import defaultdict

import numpy as np

from llmtop.engine.analysis.totals import Totals


def matmuls_of(totals: Totals) -> list[int]:
    """Give the numbers of the products with weights that ran."""
    return [number for number, stage in enumerate(totals.stages) if stage.matmul and totals.bytes[number]]


def type_of(totals: Totals, number: int) -> str:
    """Give the type of a product's matrix. A fused stage may read a norm's weights before it."""
    tensors = totals.stages[number].tensors
    return max(tensors, key=lambda tensor: len(tensor.shape)).type if tensors else ""


def ns_of_a_call(totals: Totals) -> float:
    """Fit the time that a product takes however small its matrix is, which goes to starting threads and streams.

    Each size and type of matrix is one point, with its usual time. The fit weighs the errors relative to those times.
    """
    times = defaultdict(list)
    for number in matmuls_of(totals):
        calls = totals.calls[number]
        times[type_of(totals, number), round(totals.bytes[number] / calls)].append(totals.median_ns[number] / calls)
    types = sorted({kind for kind, _ in times})
    if len(times) <= len(types):
        return 0
    usual_ns = np.array([np.median(each) for each in times.values()])
    terms = np.array([[1, *(size * (kind == each) for each in types)] for kind, size in times])
    fitted = np.linalg.lstsq(terms / usual_ns[:, None], np.ones(len(times)))[0]
    return float(np.clip(fitted[0], 0, 0.9 * usual_ns.min()))
