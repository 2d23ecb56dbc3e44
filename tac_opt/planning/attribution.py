"""Splits a placement's transfers and conversions among its ops."""

import numpy as np

from tac_opt.problem import CPU, Array, Problem


def boundary_costs_by_op(problem: Problem, sites: Array) -> Array:
    """A charge goes to the first reader that needs it if that is on an accelerator, else to the
    producer: the accelerator's call is where the time is really spent."""
    outside = problem.op_count
    paid = problem.paid(sites)
    sites = np.append(sites, problem.outside_site)
    tensors, readers = problem.reads.T
    shares = np.zeros(outside + 1)
    for column, charge in enumerate(problem.charges):
        needs = (paid[tensors, column] != 0) & ((charge.reader_sites >> sites[readers]) & 1 == 1)
        due, first = np.unique(tensors[needs], return_index=True)
        reader, producer = readers[needs][first], problem.producers[due]
        on_accelerator = (problem.site_devices[sites[reader]] != CPU) & (reader != outside)
        payers = np.where(on_accelerator | (producer == outside), reader, producer)
        np.add.at(shares, payers, paid[due, column])
    return shares[:outside]
