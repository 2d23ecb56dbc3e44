"""A subgraph as the row of partitions and CPU stretches that the plan runs."""

from typing import NamedTuple

from tac_opt.model import Op


class Stage(NamedTuple):
    device: str
    ops: list[Op]  # weight ops too
