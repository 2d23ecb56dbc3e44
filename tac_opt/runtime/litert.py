"""One model file on LiteRT's CPU interpreter, called by its signatures."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from tac_opt.base import Array
from tac_opt.graph.state import stateful_subgraphs
from tac_opt.model import Model, Signature
from tac_opt.runtime.engines import Interpreted, RuntimeFailure
from tac_opt.runtime.shapes import allocated_elements
from tac_opt.tflite.reader import parse_model, read_model

_SPARE_ELEMENTS = 1 << 16  # for recorded shapes that are placeholders


class CpuModel(Interpreted):
    """State lasts from call to call."""

    def call(self, entry: Signature, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs this file's signature with the entry's key, or else the first subgraph."""
        stored = next((s for s in self._model.signatures if s.key == entry.key), None)
        if stored is None:
            outputs = self([inputs[name] for name in entry.inputs])
            return dict(zip(entry.outputs, outputs, strict=True))
        self.invoke(stored.subgraph, {t.index: inputs[name] for name, t in stored.inputs.items()})
        return {name: self.read(stored.subgraph, t.index) for name, t in stored.outputs.items()}

    @cached_property
    def _model(self) -> Model:
        return read_source(self._source, self._label)

    @cached_property
    def stateful(self) -> bool:  # type: ignore[override]
        return bool(stateful_subgraphs(self._model))


def read_source(source: Path | bytes, label: str) -> Model:
    """The model in a file or in memory. Errors call the latter by its `label`."""
    if isinstance(source, Path):
        return read_model(source)
    return parse_model(memoryview(source), label)


def evaluate(content: bytes) -> list[Array]:
    """The outputs of a model with no inputs, unless it is far larger than its shapes claim."""
    graph = read_source(content, "the constants").subgraphs[0]
    results = [tensor for op in graph.ops for tensor in op.outputs]
    claimed = sum(tensor.elements for tensor in results)
    if allocated_elements(content, [t.index for t in results]) > claimed + _SPARE_ELEMENTS:
        raise RuntimeFailure("the constants are larger than their recorded shapes")
    return CpuModel(content)([])
