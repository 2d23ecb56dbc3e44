"""The CP-SAT steps for a device's weights, of which each call holds its own copy."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from ortools.sat.python import cp_model

from tac_opt.encode import Encoding, Expression, encode_term
from tac_opt.placement import Lane, Limit, Score, Streaming, WeightMemory, Weights
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.weights import Item, weight_terms

_MOST_SEPARATORS = 32  # for each op; they only tighten the LP
_Copies = Iterator[tuple[Expression, bool]]  # whether an op needs a new one, and under the hint


@encode_term.register
def _hold_weights(term: WeightMemory, encoding: Encoding) -> None:
    """9. The copies of a device's weights must fit."""
    encoding.model.add(_held(encoding, term.weights)[0] <= term.most)


@encode_term.register
def _pay_for_streaming(term: Streaming, encoding: Encoding) -> None:
    """10. A device pays for each byte of weights beyond its cache."""
    held, hinted = _held(encoding, term.weights)
    most = term.most_payments(encoding.problem)
    streamed = encoding.variable("streamed", max(0, hinted - term.cache), most)
    encoding.model.add(streamed >= held - term.cache)
    encoding.pay(term.prices[0], streamed, 1 << term.weights.device)


def undercounts(encoding: Encoding, solver: cp_model.CpSolver, found: Score) -> dict[Weights, int]:
    """The bytes that the model overlooked in a solution, for the devices where that matters."""
    missed, ledger = {}, ledger_of(encoding.problem)
    for term in weight_terms(encoding.problem) + (weight_terms(ledger) if ledger else []):
        held, free = term.weights.held(found), term.most if isinstance(term, Limit) else term.cache
        if held > max(free, counted := solver.value(encoding.held[term.weights][0])):
            missed[term.weights] = held - counted
    return missed


def _held(encoding: Encoding, weights: Weights) -> tuple[Expression, int]:
    """At most the bytes that a device holds, and that figure under the hint."""
    if weights not in encoding.held:
        counter = _CopyCounter(encoding)
        copies = [(item.size, *copy) for item in weights.items for copy in counter.copies(item)]
        total = cp_model.LinearExpr.sum([size * is_held for size, is_held, _ in copies])
        encoding.held[weights] = total, sum(size * hinted for size, _, hinted in copies)
    return encoding.held[weights]


class _CopyCounter:
    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._model, self._problem = encoding, encoding.model, encoding.problem
        # By subgraph and lane, and then by op: whether it is in the lane, and in which call.
        self._lanes: dict[tuple[int, Lane], tuple[dict[int, Expression], ...]] = {}

    def copies(self, item: Item) -> _Copies:
        encoding, problem = self._encoding, self._problem
        by_lane: dict[Lane, dict[int, int]] = {}
        for op, site in (use for use in item.uses if use[1] in encoding.takes[use[0]]):
            lane = Lane(int(problem.site_devices[site]), problem.groups.get(op, 0))
            masks = by_lane.setdefault(lane, {})
            masks[op] = masks.get(op, 0) | 1 << site
        for lane, masks in by_lane.items():
            yield from self._shared(lane, masks) if len(masks) > 1 else self._single(item, masks)

    def _single(self, item: Item, masks: dict[int, int]) -> _Copies:
        encoding, ((op, mask),) = self._encoding, masks.items()
        is_held, hinted = encoding.at(op, mask), self._is_hinted(op, mask)
        if item.readers:
            hinted &= any(self._is_hinted(reader, 1 << site) for reader, site in item.readers)
            is_taken, is_held = is_held, encoding.variable(f"op{op}_holds", hinted)
            for reader, site in item.readers:
                self._model.add(is_held >= is_taken + encoding.at(reader, 1 << site) - 1)
        yield is_held, hinted

    def _shared(self, lane: Lane, masks: dict[int, int]) -> _Copies:
        """An op needs a new copy if its call comes after the latest one that has a copy."""
        encoding, model = self._encoding, self._model
        subgraph = next(n for n, ops in enumerate(self._problem.subgraphs) if min(masks) in ops)
        most = encoding.most_partitions(subgraph, lane)
        if most == 1:
            hinted = any(self._is_hinted(op, sites) for op, sites in masks.items())
            is_held = encoding.variable(f"op{min(masks)}_holds", hinted)
            for op, sites in masks.items():
                model.add(is_held >= encoding.at(op, sites))
            yield is_held, hinted
            return
        if (subgraph, lane) not in self._lanes:
            levels = encoding.levels(subgraph, [lane], most, may_rise=True)
            self._lanes[subgraph, lane] = encoding.on(subgraph, [lane]), levels
        on, calls = self._lanes[subgraph, lane]
        latest: Expression = 0
        has_any: Expression = 0
        hinted_latest = 0
        for op, separators in _separators([*masks], self._problem.predecessors):
            call, is_taken = calls[op], encoding.at(op, masks[op])
            assert isinstance(call, cp_model.IntVar)
            hinted_call = encoding.hinted_values[call.index] * self._is_hinted(op, masks[op])
            hinted, hinted_latest = hinted_call > hinted_latest, max(hinted_call, hinted_latest)
            is_new = encoding.variable(f"op{op}_copies", hinted)
            earlier, latest = latest, encoding.variable(f"op{op}_latest", hinted_latest, most)
            model.add(is_new <= is_taken)
            model.add(latest <= call).only_enforce_if(is_new)
            model.add(latest <= earlier).only_enforce_if(~is_new)
            model.add(call <= latest + most * (1 - is_taken))
            # The rest follows from those rows, but not in the LP.
            had_any, has_any = has_any, encoding.variable(f"op{op}_has", hinted_latest > 0)
            model.add(has_any <= had_any + is_new)
            model.add(has_any >= is_taken)
            for separator in separators:
                model.add(is_new >= is_taken - on[separator])
            yield is_new, hinted

    def _is_hinted(self, op: int, sites: int) -> bool:
        return bool(sites >> int(self._encoding.hint.sites[op]) & 1)


def _separators(ops: list[int], predecessors: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
    """Each of some sorted ops, with ops that it follows and that follow all those before it."""
    bits = {op: 1 << position for position, op in enumerate(ops)}
    follows: dict[int, int] = {}  # by op: a bit for each of `ops` that is it or precedes it
    for op in range(ops[0], ops[-1] + 1):
        follows[op] = reduce(or_, (follows.get(n, 0) for n in predecessors[op]), bits.get(op, 0))
        if op in bits:
            found, earlier = [op], bits[op] - 1
            for later in found:
                if earlier and len(found) <= _MOST_SEPARATORS:
                    fresh = (n for n in predecessors[later] if n not in found)
                    found += [n for n in fresh if follows.get(n, 0) & earlier == earlier]
            yield op, found[1:]
