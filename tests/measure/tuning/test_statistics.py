"""Races and the fit of prices, on numbers alone."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tac_opt
from tac_opt.formulation.instance import with_devices
from tac_opt.measure.tuning.paired_timing import Timing, measured_us, race
from tac_opt.measure.tuning.posterior import Observation, Posterior
from tac_opt.measure.tuning.prices import OPS, Price, corrected, price_parts, prices_of
from tac_opt.placement import score
from tests.resources import DETECTOR


class Machine:
    """A job is its own true time. The machine may slow down as it goes, and stall at times."""

    def __init__(self, seed, drift=0.0, stalls=0.0):
        self.random, self.slowness, self.drift, self.stalls = (
            np.random.default_rng(seed),
            1,
            drift,
            stalls,
        )

    def time(self, jobs, _):
        self.slowness *= 1 + self.drift
        stalled = 1 + 4 * (self.random.random(len(jobs)) < self.stalls)
        noise = np.exp(self.random.normal(0, 0.05, len(jobs)))
        return (np.array(jobs) * self.slowness * stalled * noise)[:, None].tolist()


def wins(us, **machine):
    races = (
        race(Machine(seed, **machine), us, Timing(), 100, Timing(), True) for seed in range(200)
    )
    return sum(races) / 200


@pytest.mark.sampled
@pytest.mark.parametrize("machine", [{}, {"drift": 0.03}, {"stalls": 0.1}], ids=str)
def test_only_what_is_faster_beyond_the_noise_wins(machine):
    assert wins(100, **machine) <= 0.05
    assert wins(103, **machine) <= 0.01
    assert wins(92, **machine) >= 0.95


def test_times_compare_though_the_machine_slowed_between_races():
    machine, (best, early, late) = Machine(0), (Timing(), Timing(), Timing())
    race(machine, 200, early, 100, best, True)
    machine.slowness = 3
    race(machine, 150, late, 100, best, True)
    times = measured_us([best, early, late, Timing()])
    assert [us / times[0] for us in times[:3]] == pytest.approx([1, 2, 1.5], rel=0.05)
    assert times[3] is None


@given(st.integers(0, 1000))
def test_the_fit_recovers_prices_that_the_times_tell_apart(seed):
    random = np.random.default_rng(seed)
    truth = {Price("GPU", kind): 3 ** random.uniform(-1, 1) for kind in ("convolution", "launch")}
    truth[Price("CPU", "convolution")] = 1000 ** random.uniform(-1, 1)
    seen = [Observation({price: 50}, 50 * factor, 0.01) for price, factor in truth.items()]
    seen.append(Observation(dict.fromkeys(truth, 10), 10 * sum(truth.values()), 0.01))
    fitted = Posterior(prices_of(["CPU", "GPU"]), seen, 0).factors
    assert {price: fitted[price] for price in truth} == pytest.approx(truth, rel=0.03)


def test_a_device_that_was_never_timed_is_worth_a_trial_until_it_has_lost():
    cpu, gpu = {Price("CPU", "matmul"): 100}, {Price("GPU", "matmul"): 150}
    seen, prices = [Observation(cpu, 100, 0.01)], prices_of(["CPU", "GPU"])
    assert Posterior(prices, seen, 0).expected_gain(gpu, cpu, 1) > 0.1
    assert (
        Posterior(prices, [*seen, Observation(gpu, 150, 0.01)], 0).expected_gain(gpu, cpu, 1) == 0
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_parts_of_a_total_predict_it_under_other_prices(seed):
    pins = ["index:0-3=GPU", "index:4=CPU", "index:5-8=NPU"]
    found, random = (
        tac_opt.solve_outcome(DETECTOR, {"pins": pins}).found,
        np.random.default_rng(seed),
    )
    factors = {price: math.exp(random.normal()) for price in prices_of(["CPU", "GPU", "NPU"])}
    repriced = with_devices(found.instance, corrected(found.instance.devices, factors))
    placed, parts = (
        score(repriced.problem, found.best.sites),
        price_parts(found.instance, found.best, {}),
    )
    assert OPS not in {price.kind for price in parts}
    assert sum(x * factors[price] for price, x in parts.items()) == pytest.approx(
        placed.total, rel=2e-3
    )
    assert price_parts(repriced, placed, factors) == pytest.approx(parts, rel=0.01, abs=0.5)
