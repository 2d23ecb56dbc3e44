"""The one pass over the graph before pricing: exact changes that leave less to run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tac_opt.graph.dataflow import Dataflow, trace
from tac_opt.transforms.folding import fold_static_shapes


@dataclass(frozen=True)
class OpMap:
    """Ties the ops that are priced to the input's ops. Both are numbered as in their dataflow."""

    origins: Sequence[int]  # by op: the input's op that it stands for
    carriers: Sequence[int]  # by input op: what became of it, or the op that it was folded into
    changes: Mapping[int, str]  # by input op: the clean-up that changed or removed it

    @classmethod
    def identity(cls, flow: Dataflow) -> "OpMap":
        return cls(range(len(flow.ops)), range(len(flow.ops)), {})

    def heir(self, input_op: int) -> int:
        """The input's op that its carrier stands for."""
        return self.origins[self.carriers[input_op]]

    def is_removed(self, input_op: int) -> bool:
        return self.heir(input_op) != input_op

    @property
    def removed(self) -> list[int]:
        return sorted(filter(self.is_removed, self.changes))


def clean_up(flow: Dataflow, protected: Collection[int]) -> tuple[Dataflow, OpMap]:
    """The `protected` ops are never removed."""
    folded = fold_static_shapes(flow.model, {flow.ops[op] for op in protected})
    if folded is None:
        return flow, OpMap.identity(flow)
    clean = trace(folded.model)
    old, new = flow.numbers(), clean.numbers()
    origins = [old[place] for place in new]
    carriers = [new[place[0], folded.removed.get(place, place[1])] for place in old]
    changes = {old[place]: "FoldStaticShapes" for place in folded.changed}
    return clean, OpMap(origins, carriers, changes)
