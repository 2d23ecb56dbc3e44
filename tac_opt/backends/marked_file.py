"""The model that a placement deploys as: its stages, and the marks that keep them so."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tac_opt.model import Model, Op, Subgraph
from tac_opt.schemas.plan import Mark


class Stage(NamedTuple):
    """A partition, or a stretch of ops on the CPU."""

    device: str
    ops: list[Op]  # weight ops too


@dataclass
class Marking:
    """A file while the backends mark it, one after another."""

    graphs: list[Subgraph]  # their ops are those of the `stages`; a mark may add some
    stages: list[list[Stage]]  # by subgraph, as the runtime is to divide it
    kinds: frozenset[str]  # of the marks that the file may have
    is_pinned: bool  # whether the user holds some ops to devices
    marks: list[Mark] = field(default_factory=list)  # each at the price of one run
    # By subgraph, the ops to write, where the runtime first has to make the stages of them.
    written: dict[int, list[Op]] = field(default_factory=dict)


@dataclass(frozen=True)
class MarkedFile:
    model: Model
    marks: list[Mark]
    stages: list[list[Stage]]  # by subgraph
    accelerators: dict[int, str]  # by device, what the app asks for; only those that have ops

    @property
    def price(self) -> float:
        return math.fsum(mark.cost for mark in self.marks)

    @property
    def asked_for(self) -> list[str]:
        """All that the app must ask for, in the order in which LiteRT applies them."""
        return [*(name for name in ("NPU", "GPU") if name in self.accelerators.values()), "CPU"]

    def partition_count(self, device: str) -> int:
        return sum(stage.device == device for stages in self.stages for stage in stages)
