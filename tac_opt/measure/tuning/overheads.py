"""Times an accelerator's launch and transfers alone. In a whole file, the ops would hide them."""

from collections.abc import Iterator
from contextlib import suppress
from statistics import median

import numpy as np

from tac_opt.checking.checker import Checker
from tac_opt.graph.extraction import extract
from tac_opt.hardwares.hardware import Hardware
from tac_opt.measure.tuning.posterior import Observation
from tac_opt.measure.tuning.prices import Price
from tac_opt.measure.tuning.race import Timing, time_alone
from tac_opt.model import Model, Op, Tensor
from tac_opt.runtime.targets.job import feed_of
from tac_opt.runtime.targets.target import JOB_FAILURES

_SMALL, _LARGE = (1, 1, 1, 16), (1, 256, 256, 16)
_ERROR = 0.1  # the one op is not quite free


def time_overheads(checker: Checker, device: Hardware, accelerator: str) -> Iterator[Observation]:
    """By a model that takes one corner of its input, which is tiny and then large."""
    spec, copies = device.spec, checker.target.times_copies
    for shape in (_SMALL, _LARGE) if copies else (_SMALL,):
        source, corner = (
            Tensor("input", "float32", shape),
            Tensor("corner", "float32", (1, 1, 1, 8)),
        )
        window = (
            Tensor.constant("window", np.array(own, np.int32)) for own in ([0] * 4, corner.shape)
        )
        piece = extract(Model([]), [Op("SLICE", (source, *window), (corner,))], [corner])
        job = checker.job(
            piece, (accelerator, "CPU"), [feed_of(piece, [np.ones(shape, np.float32)])]
        )
        paid = {"launch": spec.launch_cost}
        if copies:
            paid["transfer"] = 2 * spec.transfer_fixed * spec.transfer_scale
            paid["byte"] = source.nbytes * spec.upload_per_byte * spec.transfer_scale
        with suppress(*JOB_FAILURES):
            time_alone(checker.target, job, timing := Timing())
            parts = {Price(device.name, kind): part for kind, part in paid.items() if part}
            yield Observation(parts, median(timing.batches), _ERROR)
