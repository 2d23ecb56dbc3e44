"""Follows a profile's rows through a model's ops, to find what each delegate and kernel ran.

A delegate's rows name no op, and it numbers its kernels from 0 in each partition. So kernels of
different partitions that agree in name and number share a row, which stands where it first ran.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from tac_opt.base import first_few, plural
from tac_opt.measure.importer.kernel_matcher import KernelMatcher
from tac_opt.measure.importer.kernels import TRANSFER, WEIGHTED, Engine, is_attention
from tac_opt.measure.importer.nodes import Node, nodes_of, placed_ops
from tac_opt.measure.importer.profile_rows import INTERNAL, ProfileError, Row, other_model
from tac_opt.measure.importer.row_places import bare, check_partitions, readings, tie_builtins
from tac_opt.model import COMPOSITE, Model

_MAX_HOLES = 2  # numbers in a row at which no kernel fits, before a partition counts as over


@dataclass
class Trace:
    """What a profile's rows say of the ops, in all the subgraphs that have rows."""

    rows: list[Row]
    nodes: list[Node] = field(default_factory=list)
    builtins: dict[Row, Node] = field(default_factory=dict)
    calls: dict[Row, list[list[Node]]] = field(default_factory=dict)  # the ops of each tied call
    untied: dict[Row, int] = field(default_factory=dict)  # a kernel's other calls, in one pass
    engines: dict[Node, Engine] = field(default_factory=dict)  # where that is known
    folded: set[Node] = field(default_factory=set)  # their work is in a neighbour's kernel

    def engine_of(self, row: Row) -> Engine | None:
        """None stands for the interpreter's own kernels and steps."""
        is_builtin = row in self.builtins or "flex" in row.op_type
        return row.engine if (row.is_kernel or row.is_partition) and not is_builtin else None


@dataclass(eq=False)
class _Partition:
    engine: Engine
    row: Row | None = None  # its own, if the delegate prints one
    fresh: dict[int, Row] = field(default_factory=dict)  # kernels that first ran here, by number


class _Replay:
    """Of one subgraph, whose `rows` are in the order in which they first ran."""

    def __init__(self, nodes: list[Node], rows: list[Row], builtins: dict[Row, Node]) -> None:
        self._builtins = builtins
        kernels = [row for row in rows if row.is_kernel and row not in builtins]
        # A loop multiplies every row's calls, and so does LiteRT's own summary of several runs.
        passes = max(min(row.calls for row in builtins or rows), 1)
        self._untied = {row: max(round(row.calls / passes), 1) for row in kernels}
        self._kernels = [row for row in kernels if row.kinds != (TRANSFER,)]
        steps = list(_steps(rows, builtins, set(self._kernels)))
        self._steps = steps[: len(nodes) + 1]  # each takes an op, so further ones cannot be tied
        self._partitions = [step for step in self._steps if isinstance(step, _Partition)]
        self._engines = {p.engine for p in self._partitions} | {r.engine for r in self._kernels}
        self._matcher = KernelMatcher(nodes, set(builtins.values()), self._engines)
        # The rows that have calls left for later partitions, by number.
        self._shared: dict[Engine, dict[int, list[Row]]] = {engine: {} for engine in Engine}
        self._share(row for row in self._kernels if row.subgraph == INTERNAL)
        self._producers: dict[str, list[Node]] = {}
        for node in self._matcher.delegated:
            for tensor in node.op.outputs:
                self._producers.setdefault(bare(tensor.name), []).append(node)

    def add_to(self, trace: Trace) -> None:
        matcher = self._matcher
        if self._run_steps():
            self._check_weighted()
            self._settle_ops_without_kernels()
        trace.builtins |= self._builtins
        trace.calls |= {row: [[node]] for row, node in self._builtins.items()} | matcher.calls
        trace.untied |= self._untied
        trace.engines |= matcher.engines
        trace.folded |= matcher.folded

    def _run_steps(self) -> bool:
        """Returns whether the rows could be followed to their end."""
        previous: Node | _Partition | None = None
        for step in self._steps:
            if isinstance(step, Node):
                self._run_builtin(step)
            else:
                if isinstance(previous, _Partition) and previous.engine is step.engine:
                    self._run_merged(set(Engine) - {step.engine})  # something lies between them
                if not self._run_partition(step) and self._hides_the_rest(step):
                    return False
            previous = step
        self._run_merged(set(Engine))
        return True

    def _run_builtin(self, node: Node) -> None:
        pending = self._matcher.pending
        if not pending.isdisjoint(node.after):
            self._run_merged(set(Engine))
        pending.difference_update([node, *self._matcher.unfinished([node], with_weighted=False)])

    def _run_merged(self, engines: Collection[Engine]) -> None:
        """A partition leaves no row of its own if all its kernels share earlier rows."""
        for engine in Engine:
            if engine in engines and self._shared[engine]:
                self._run_kernels(_Partition(engine))

    def _run_partition(self, partition: _Partition) -> bool:
        """Returns whether the profile shows which ops it held."""
        is_itemized, row = self._run_kernels(partition), partition.row
        if row is None or row.subgraph:  # only the first subgraph's tensors have their own names
            return is_itemized
        names = row.outputs.replace("\t", ",").split(",")
        outputs = [self._producers.get(bare(name), []) for name in names]
        if any(len(producers) != 1 for producers in outputs):
            return is_itemized
        last = [node for (node,) in outputs if node in self._matcher.pending]
        self._matcher.finish([*last, *self._matcher.unfinished(last)], partition.engine)
        return True

    def _hides_the_rest(self, partition: _Partition) -> bool:
        """After a partition of unknown extent, nothing tells where the other engine began."""
        if len(self._engines) == 1 or partition.row is None:
            return False
        later = self._partitions[self._partitions.index(partition) :]
        ahead = chain((other.engine for other in later), (row.engine for row in self._untied))
        return any(engine is not partition.engine for engine in ahead)

    def _run_kernels(self, partition: _Partition) -> bool:
        """Returns whether any kernel fits."""
        engine, fresh, shared = partition.engine, partition.fresh, self._shared[partition.engine]
        # With two engines, a shared row past the end could take the other's ops.
        max_holes = _MAX_HOLES if len(self._engines) == 1 else 0
        holes, end, fitted = 0, max(fresh, default=-1), False
        self._matcher.start_partition()
        for number in sorted({*fresh, *shared}):
            rows = [fresh[number]] if number in fresh else shared[number]
            if row := self._matcher.tie(rows, engine, is_certain=number in fresh):
                holes, fitted = 0, True
                self._untied[row] -= 1
                if not self._untied[row]:
                    del self._untied[row]
                    rows.remove(row)
            elif (holes := holes + 1) > max_holes and number >= end:
                break
        self._matcher.end_partition(engine)
        self._share(row for row in fresh.values() if row in self._untied)
        return fitted

    def _share(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._shared[row.engine].setdefault(row.number or 0, []).append(row)

    def _check_weighted(self) -> None:
        """No delegate adds or drops a convolution."""
        kernels = [row for row in self._kernels if set(row.kinds) & set(WEIGHTED)]
        ops = [node for node in self._matcher.delegated if node.op.type in WEIGHTED]
        is_itemized = all(partition.fresh for partition in self._partitions)
        lists_all = is_itemized and (kernels or self._engines == {Engine.XNNPACK})
        spare = sum(self._untied.get(row, 0) for row in kernels)
        if spare or (lists_all and not self._matcher.pending.isdisjoint(ops)):
            count = spare + sum(len(self._matcher.calls.get(row, ())) for row in kernels)
            raise other_model(
                f"its {count} convolution and fully connected kernels do not match the model's "
                f"{plural(len(ops), 'such op')}; if the delegate "
                "rearranged them, profile without it (--use_xnnpack=false)"
            )

    def _settle_ops_without_kernels(self) -> None:
        matcher, engines = self._matcher, self._matcher.engines
        itemized = {row.engine for row in matcher.calls}
        strays = {row.kinds[0] for row in self._untied if row.engine is Engine.XNNPACK}
        for node in matcher.delegated:
            if node in matcher.made:
                continue
            if len(self._engines) == 1:
                (engines[node],) = self._engines
            elif strays and strays & matcher.recipes[Engine.XNNPACK][node].steps[0]:
                engines.pop(node, None)  # it may be in a partition that has no row of its own
            if engines.get(node) in itemized and matcher.recipes[engines[node]][node].may_fold:
                matcher.folded.add(node)


def _steps(
    rows: list[Row], builtins: dict[Row, Node], kernels: set[Row]
) -> Iterator[Node | _Partition]:
    """The builtin ops, and the partitions that have rows, in run order."""
    current, highest = None, -1
    for row in rows:
        if row in builtins:
            current = None
            yield builtins[row]
        elif row.is_partition and "flex" not in row.op_type:
            current, highest = _Partition(row.engine, row), -1
            yield current
        elif row in kernels and row.subgraph != INTERNAL:
            number = highest + 1 if row.number is None else row.number
            if current is None or current.engine is not row.engine or number <= highest:
                current = _Partition(row.engine)
                yield current
            current.fresh[number], highest = row, number


def trace_of(model: Model, rows: list[Row]) -> Trace:
    """If the rows name no subgraphs, the reading that ties the most of them counts."""
    traces, errors = [], []
    for reading in readings(model, rows):
        try:
            traces.append(_trace(model, reading))
        except ProfileError as error:
            errors.append(error)
        if traces and not traces[-1].untied:
            break
    if not traces:
        raise errors[0]
    return min(traces, key=lambda trace: len(trace.untied))


def _trace(model: Model, rows: list[Row]) -> Trace:
    tables: dict[int, list[Row]] = {}
    for row in rows:
        if row.is_builtin or row.is_kernel or row.is_partition:
            if not INTERNAL <= row.subgraph < len(model.subgraphs):
                raise other_model(f"{row.place} is in subgraph {row.subgraph}, which it lacks")
            tables.setdefault(row.subgraph, []).append(row)
    check_partitions(model, rows)
    internal = tables.pop(INTERNAL, [])
    owners = [index for index, table in tables.items() if any(row.is_partition for row in table)]
    if internal and len(owners) <= 1:  # otherwise the kernels of several subgraphs share rows
        tables.setdefault(owners[0] if owners else 0, []).extend(internal)

    trace = Trace(rows)
    for index, table in tables.items():
        nodes = _nodes(model, index, table)
        builtins = tie_builtins(model, index, nodes, table)
        if all(row.number is not None for row in table):
            _check_whole(index, nodes, set(builtins.values()), rows)
        _Replay(nodes, table, builtins).add_to(trace)
        trace.nodes += nodes
    return trace


def _nodes(model: Model, subgraph: int, rows: list[Row]) -> list[Node]:
    """LiteRT inlines the composites that no delegate takes. Old versions call them."""
    is_called = any(row.op_type == COMPOSITE.casefold() for row in rows)
    has_xnnpack = any(row.is_kernel and row.engine is Engine.XNNPACK for row in rows)
    graph = model.subgraphs[subgraph]
    return nodes_of(model, graph, lambda op: is_called or (has_xnnpack and is_attention(op)))


def _check_whole(subgraph: int, nodes: list[Node], timed: set[Node], rows: list[Row]) -> None:
    """An op without a row must be a delegate's, and a loop only a whole partition's."""
    rest = placed_ops(node for node in nodes if node not in timed and len(node.path) == 1)
    if rest and any(row.is_kernel for row in rows):
        rest = [op for op in rest if op.type in ("WHILE", "IF")]
    if rest and not any(row.is_partition for row in rows):
        raise other_model(f"no row for {first_few([op.describe(subgraph) for op in rest])}")
