"""Rounds a layer's weights so that their errors cancel.

Neighbouring pixels are alike, and activations seldom average to zero. So errors that lean one way
within a filter add up, and shift its whole output. Rounding a few weights the other way prevents
that, and needs no data.
"""

import numpy as np

from tac_opt.base import Array


def balanced(weights: Array, scales: Array, axis: int) -> Array:
    """In int8, each less than a step off. `scales` are one in all, or one for each output channel,
    and those lie along `axis`."""
    by_output = np.moveaxis(np.nan_to_num(weights), axis, 0)
    outputs, inputs = len(by_output), by_output.shape[-1] if axis == 0 else 1
    windows = by_output.reshape(outputs, -1, inputs).transpose(0, 2, 1)
    exact = np.divide(windows, scales.reshape(-1, 1, 1), order="C", dtype=np.float32)
    np.clip(exact, -127, 127, out=exact)
    errors = np.rint(exact) - exact
    _cancel(errors.reshape(outputs * inputs, -1))
    _cancel(errors.reshape(outputs, -1))
    steps = np.rint(exact + errors).astype(np.int8).transpose(0, 2, 1)
    return np.ascontiguousarray(np.moveaxis(steps.reshape(by_output.shape), 0, axis))


def _cancel(errors: Array) -> None:
    """Brings each row's sum within half a step, by turning its largest errors around."""
    excess = np.rint(errors @ np.ones(errors.shape[1], np.float32))
    while (rows := np.flatnonzero(excess)).size:
        signs = np.sign(excess[rows])
        errors[rows, (errors[rows] * signs[:, None]).argmax(axis=1)] -= signs
        excess[rows] -= signs
