"""Splits a placement's transfers and conversions among its ops."""

import numpy as np

from tac_opt.base.arrays import Array
from tac_opt.placement.problem import Problem
from tac_opt.placement.schedule import CPU
from tac_opt.placement.terms import Boundaries


def boundary_costs_by_op(problem: Problem, sites: Array) -> Array:
    """A charge goes to the first reader that needs it if that is on an accelerator, else to the
    producer: the accelerator's call is where the time is really spent."""
    term, caller = Boundaries.of(problem), problem.op_count
    on_accelerator = np.append(problem.site_devices[sites] != CPU, False)
    shares = np.zeros(caller + 1)
    for _, rows, prices in term.first_reads(sites):
        producers, readers = term.producers[term.reads[rows, 0]], term.reads[rows, 1]
        payers = np.where(on_accelerator[readers] | (producers == caller), readers, producers)
        np.add.at(shares, payers, prices)
    return shares[:caller]
