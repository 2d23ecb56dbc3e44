"""Small models that run one op, and valid inputs for them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tac_opt.errors import TacOptError
from tac_opt.export.pieces import standalone
from tac_opt.forms.widen import dequantized, float_twin, widen
from tac_opt.measure.stopwatch import Trial, cpu_outputs
from tac_opt.measure.worker import Worker
from tac_opt.model import Array, Model, Op, Tensor
from tac_opt.planning.state import called_by, handle_makers
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.writer import model_bytes


def is_fed(tensor: Tensor) -> bool:
    """Whether a caller can supply or read it."""
    return not (tensor.is_constant or tensor.is_variable or tensor.dtype in ("resource", "variant"))


def free_inputs(ops: Sequence[Op]) -> list[Tensor]:
    made = {tensor for op in ops for tensor in op.outputs}
    return list(dict.fromkeys(t for op in ops for t in op.operands if is_fed(t) and t not in made))


def piece(model: Model, ops: list[Op], outputs: Iterable[Tensor]) -> Model:
    """A model of those ops, whose inputs are their `free_inputs`."""
    return standalone(
        model,
        "main",
        ops,
        {f"input_{number}": tensor for number, tensor in enumerate(free_inputs(ops))},
        {f"output_{number}": tensor for number, tensor in enumerate(dict.fromkeys(outputs))},
    )


def trial_of(
    model: Model, ops: list[Op], outputs: Iterable[Tensor], values: Mapping[Tensor, Array]
) -> Trial:
    """Inputs that `values` lacks are made up."""
    random = np.random.default_rng(0)
    inputs = [
        values[t] if t in values else random_array(t.dtype, t.shape, random)
        for t in free_inputs(ops)
    ]
    return Trial(model_bytes(piece(model, ops, outputs)), inputs)


class Trials:
    """Makes trials of a model's ops, on the values that they meet when the model runs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._values: dict[Tensor, Array] = {}
        ops = [op for _, op in model.all_ops()]
        self._makers = handle_makers(ops)
        self._initializers = [op for op in ops if op.type == "CALL_ONCE"]

    def record(self, ops: Iterable[Op], worker: Worker) -> None:
        """Runs each subgraph once, a callee on its caller's operands, to see what `ops` read."""
        model = self._model
        callers = [op for _, op in model.all_ops() if op.called_subgraphs]
        wanted = {tensor for op in [*ops, *callers] for tensor in op.operands if is_fed(tensor)}
        entries = [entry.subgraph for entry in model.entries()]
        callees = called_by(model, (op for index in entries for op in model.subgraphs[index].ops))
        for index in dict.fromkeys([*entries, *callees]):
            body = [op for op in model.subgraphs[index].ops if not op.is_weight_op]
            if taps := [tensor for op in body for tensor in op.outputs if tensor in wanted]:
                # Where the subgraph cannot run, its ops are tried on made-up values.
                with suppress(TacOptError):
                    trial = trial_of(model, body, taps, self._values)
                    self._values.update(zip(taps, worker.call(cpu_outputs, trial), strict=True))
                    self._values.update(zip(free_inputs(body), trial.inputs, strict=True))
            for op in body:
                self._pass_operands(op)

    def _pass_operands(self, caller: Op) -> None:
        for index in caller.called_subgraphs:
            # From the end, because an IF's first operand is its condition.
            inputs = self._model.subgraphs[index].inputs
            for operand, parameter in zip(caller.operands[::-1], inputs[::-1], strict=False):
                value = operand.values() if operand.is_readable else self._values.get(operand)
                if value is not None and operand.dtype == parameter.dtype:
                    self._values.setdefault(parameter, value)

    def stored(self, op: Op, copies: int = 1) -> Trial:
        """Each copy has its own activations, so that no optimizer can merge them."""
        setup = [self._makers[tensor] for tensor in op.operands if tensor in self._makers]
        if setup or op.called_subgraphs:
            setup = [*(other for other in self._initializers if other is not op), *setup]
        ops = []
        values: dict[Tensor, Array] = {}
        for _ in range(copies):
            own = {t: replace(t) for t in [*filter(is_fed, op.operands), *op.outputs]}
            values |= {copy: self._values[t] for t, copy in own.items() if t in self._values}
            inputs = tuple(t and own.get(t, t) for t in op.inputs)
            ops.append(replace(op, inputs=inputs, outputs=tuple(own[t] for t in op.outputs)))
        outputs = [tensor for copy in ops for tensor in copy.outputs if is_fed(tensor)]
        return trial_of(self._model, [*setup, *ops], outputs, values)

    def widened(self, op: Op) -> Trial:
        twins = {t: float_twin(t) for t in op.operands if t.is_quantized and is_fed(t)}
        values = {t: self._values[t] for t in op.operands if t in self._values}
        values |= {twin: dequantized(t, values[t]) for t, twin in twins.items() if t in values}
        wide = widen(op, lambda tensor: twins.get(tensor) or float_twin(tensor))
        return trial_of(self._model, [wide], wide.outputs, values)
