"""How much the rounding of each tensor would add to the outputs' squared relative error.

A random projection of the outputs is differentiated once for each sample. Its gradient times a
tensor's rounding errors then gives that tensor's share, to first order. So all shares together
cost a few runs of the model, however many ops it has.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.shapes import flag_dynamic
from tac_opt.model import Op, Quantization, Tensor
from tac_opt.runtime.execution import ModelFile, Tapped, real_values
from tac_opt.runtime.gradients import Backward, energy, is_real
from tac_opt.runtime.samples import Sample

WEIGHTS, TABLE = "weights", "table"
Source = tuple[int, str]  # a tensor's index; and its dtype, or what else its op adds to it
_TABLE_STEPS = 512  # between which an int16 kernel interpolates


class Rounding(NamedTuple):
    """What narrowing would do to one subgraph, by tensor index."""

    steps: Mapping[int, Mapping[str, Quantization]]  # by dtype too
    weights: Mapping[int, tuple[Array, Array]]  # for a layer's result: in int8, and their scales


@np.errstate(all="ignore")
def measure_noise(
    path: Path, key: str, samples: Sequence[Sample], rounding: Rounding
) -> dict[Source, float]:
    """Infinite for a tensor that integers cannot hold. Call it in a child process."""
    file = ModelFile.read(path, "the model")
    flag_dynamic(file.model)
    entry = file.model.entries_by_key()[key]
    ops = [op for op in file.model.subgraphs[entry.subgraph].ops if not op.is_weight_op]
    tapped = Tapped(file, (t for op in ops for t in op.outputs if is_real(t)))
    noise, random = defaultdict[Source, float](float), np.random.default_rng(0)
    for sample in samples:
        found = ((t, real_values(t, v)) for t, v in tapped.stream(key, sample))
        values = {t: v.astype(np.float32, copy=False) for t, v in found if v.dtype.kind in "fiub"}
        _Pass(values, rounding, random, noise).run(ops, [*entry.outputs.values()])
    return {
        s: math.inf if math.isnan(total) else total / len(samples) for s, total in noise.items()
    }


class _Pass:
    """Goes back through one call, and adds what it finds to `noise`."""

    def __init__(
        self,
        values: dict[Tensor, Array],
        rounding: Rounding,
        random: np.random.Generator,
        noise: defaultdict[Source, float],
    ) -> None:
        self._values, self._rounding, self._back = values, rounding, Backward(values, random)
        self._noise = noise

    def run(self, ops: Sequence[Op], outputs: Sequence[Tensor]) -> None:
        values, back, gradients = self._values, self._back, dict[Tensor, Array]()
        for tensor in (tensor for tensor in outputs if tensor in values):
            finite = values[tensor][np.isfinite(values[tensor])].astype(float)
            power = energy(finite) or max(finite.size, 1)
            gradients[tensor] = back.signs(values[tensor].shape, power**-0.5)
        for op in (op for op in reversed(ops) if not gradients.keys().isdisjoint(op.outputs)):
            results = [self._take(tensor, gradients) for tensor in op.outputs]
            results[0] = back.before_clamp(op, results[0])
            self._add_own_noise(op, results)
            for tensor, part in back.through(op, results):
                if tensor.is_constant:
                    self._add_rounding(tensor, part)
                elif tensor in values and is_real(tensor):
                    gradients[tensor] = gradients[tensor] + part if tensor in gradients else part
            for tensor in op.outputs:
                values.pop(tensor, None)
        for tensor in list(gradients):
            self._take(tensor, gradients)

    def _take(self, tensor: Tensor, gradients: dict[Tensor, Array]) -> Array:
        """Its gradient, which is complete now."""
        if (gradient := gradients.pop(tensor, None)) is None:
            shape = self._values[tensor].shape if tensor in self._values else ()
            return np.zeros(shape, np.float32)
        if not math.isfinite(energy(gradient)):
            gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
        self._add_rounding(tensor, gradient)
        return gradient

    def _add_rounding(self, tensor: Tensor, gradient: Array) -> None:
        for dtype, steps in self._rounding.steps.get(tensor.index, {}).items():
            scale, zero, limits = steps.scales[0], int(steps.zero_points[0]), np.iinfo(dtype)
            exact = np.atleast_1d(self._back.value(tensor) / scale)
            errors = np.rint(exact)
            np.clip(errors, limits.min - zero, limits.max - zero, out=errors)
            errors -= exact
            if not math.isfinite(energy(errors)):
                errors[np.isinf(errors)] = 0  # saturating serves a mask as well
            errors *= gradient
            self._noise[tensor.index, dtype] += float(scale) ** 2 * _power(errors)

    def _add_own_noise(self, op: Op, gradients: Sequence[Array]) -> None:
        index, back = op.outputs[0].index, self._back
        if index in self._rounding.weights:
            weights, (stored, scales) = back.value(op.input(1)), self._rounding.weights[index]
            errors, shift = stored * scales - weights, None
            with suppress(ValueError):
                shift = back.with_weights(op, errors)
            if shift is None:
                added = (
                    back.relative_effect(op, gradients) * energy(errors) / (energy(weights) or 1)
                )
            else:
                added = _power(shift * gradients[0])
            self._noise[index, WEIGHTS] += added
        elif op.type == "GELU" and (
            steps := self._rounding.steps.get(op.operands[0].index, {}).get("int16")
        ):
            # A chord misses by about an eighth of its squared length, times the curvature.
            miss = (float(steps.scales[0]) * 2**16 / _TABLE_STEPS) ** 2 / 32
            is_curved = np.abs(back.value(op.input(0))) < 1
            self._noise[index, TABLE] += miss**2 * _power(gradients[0] * is_curved)


def _power(effects: Array) -> float:
    """Errors may lean one way along a channel or a row. Otherwise they are independent."""
    if not effects.size:
        return 0.0
    rows = effects.reshape(-1, effects.shape[-1] if effects.ndim else 1)
    sums = (np.ones(len(rows), np.float32) @ rows, rows @ np.ones(rows.shape[1], np.float32))
    return max(energy(rows), *(energy(each) for each in sums if each.size > 8), 0.0)
