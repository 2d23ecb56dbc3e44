"""What a flatbuffer cannot say about a placement, and the MLIR must."""

from dataclasses import dataclass, field
from typing import TypeAlias

Attributes: TypeAlias = dict[str, str | float | dict[str, float]]
OpPlace: TypeAlias = tuple[int, int]  # a subgraph's index, and an op's index in it


@dataclass
class Marks:
    ops: dict[OpPlace, Attributes] = field(default_factory=dict)
    functions: dict[str, Attributes] = field(default_factory=dict)
    callees: dict[OpPlace, str] = field(default_factory=dict)  # for ops that stand for calls
