"""The placements that other tools would choose, priced by the same scorer as the optimum."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from tac_opt.formulation.instance import Instance
from tac_opt.placement import Score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.baselines.upstream import greedy_sites, pipeline_sites, with_upstream_rewrites
from tac_opt.planner.prediction import Prediction, StockRuntime, delegated, score_as_run

RIGHT_RESULTS = "the need for right results"  # which a baseline may violate


def score_baselines(instance: Instance) -> dict[str, Score]:
    """Within the plan's own rules, so that the search can start from them."""
    plain, upstream = instance.plain_problem, with_upstream_rewrites(instance)
    uncut = partial(score_as_run, instance)
    greedy = greedy_sites(plain)
    on_host = uncut(plain, plain.host_sites)
    if on_host.partitions:
        # The CPU has no price for a compiled op, so this one is shown with its chip's.
        on_host = replace(on_host, violations=[Violation("op support"), *on_host.violations])
    baselines = {
        "cpu": on_host,
        "greedy": uncut(plain, greedy),
        "tac": uncut(upstream.problem, pipeline_sites(upstream, greedy)),
    }
    divided = cache(partial(delegated, instance))
    return baselines | {name: divided(asked) for name, asked in _delegates(instance).items()}


def stock_baselines(stored: Instance, within_rules: Mapping[str, Score]) -> dict[str, Prediction]:
    """The `delegate` baselines among those, as the stock runtime really runs them."""
    runtime, by_choice = StockRuntime(stored), dict[tuple[int, ...], Prediction]()
    choices = {name: asked for name, asked in _delegates(stored).items() if name in within_rules}
    for name, asked in choices.items():
        by_choice[asked] = by_choice.get(asked) or runtime.predict(asked, within_rules[name])
    return {name: by_choice[asked] for name, asked in choices.items()}


def _delegates(instance: Instance) -> dict[str, tuple[int, ...]]:
    """By baseline, the accelerators that the app asks for."""
    accelerators = instance.request.accelerators
    alone = {f"delegate:{instance.devices[number].name}": (number,) for number in accelerators}
    return {"delegate": tuple(accelerators), **alone}
