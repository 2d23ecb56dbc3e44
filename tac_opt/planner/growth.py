"""Keeps a deployed file within the limit on its size."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, cast

from tac_opt.base import InfeasibleError, TimeLimitError
from tac_opt.formulation.request import Request
from tac_opt.graph.extraction import weight_bytes
from tac_opt.model import Model
from tac_opt.planner.search import Found
from tac_opt.schemas.fleet import Growth
from tac_opt.tflite.writer import write_model

_ATTEMPTS = 3
_STAMP_BYTES = 128  # and what each entry point adds to it
_TABLE_BYTES = 256  # more than any op or tensor takes, besides its name and scales

Search = Callable[[Request], Found]


def within_growth(request: Request, search: Search) -> tuple[Found, Found | None]:
    """The best plan found whose file fits, and the best of all if that is another. Only then is
    the limit posed, since the presolve cannot handle it."""
    unlimited = search(request)
    if fits(unlimited):
        return unlimited, None
    fitting: list[Found] = []

    def attempt(narrower: Request) -> Found | None:
        with suppress(InfeasibleError, TimeLimitError):
            fitting.extend(filter(fits, [found := search(narrower)]))
            return found
        return None

    if rewrites := request.rewrites:  # most growth is that of unpacked weights
        exact = {n: [r for r in offered if not r.retypes] for n, offered in rewrites.items()}
        attempt(replace(request, rewrites=exact))
    # Unpacking some of them helps no NPU of a fleet, which needs all.
    found: Found | None = None if fitting and request.sharers else unlimited
    for _ in range(_ATTEMPTS):
        if found is not None and (excess := _excess(found)) > 0:
            found = attempt(replace(request, most_weight_bytes=_weights(_model(found)) - excess))
    if not fitting:
        attempt(replace(request, rewrites=None, keep_types=True, mark_kinds=frozenset()))
    if not fitting:
        factor = least_factor(file_size(unlimited), _input_size(request))
        raise InfeasibleError(
            f"no file within the constraints was found with at most {request.most_bytes:,} bytes; "
            f"--max-growth {factor:g} allows one"
        )
    # A limit on weights only stands in for that on the file, so its optimum proves nothing.
    best = min(fitting, key=lambda found: found.best.rank)
    return replace(best, lower_bound=min(best.lower_bound, unlimited.lower_bound)), unlimited


def growth_of(request: Request, unlimited: Found | None, saving: float) -> Growth | None:
    """`saving` is the share that the `unlimited` plan would save."""
    if request.most_bytes is None:
        return None
    if unlimited is None or saving <= 0:
        return Growth(_input_size(request), request.most_bytes)
    return Growth(_input_size(request), request.most_bytes, file_size(unlimited), round(saving, 6))


def fits(found: Found) -> bool:
    return _excess(found) <= 0


def least_factor(size: int, input_size: int) -> float:
    """The `--max-growth` that allows a file of that size, in hundredths."""
    return -(-100 * size // input_size) / 100


def is_unchanged(found: Found) -> bool:
    """Whether its file has the input's own graph, so that the input's bytes can stand for it."""
    stored = found.instance.request.forms.flow.model
    return _model(found).subgraphs == stored.subgraphs and not stored.is_sized


def file_size(found: Found) -> int:
    """No less than the deployed model will have."""
    model, counter = _model(found), _Counter()
    write_model(model, cast(BinaryIO, counter))
    added = sum(tensor.index < 0 for tensor in {t for _, op in model.all_ops() for t in op.tensors})
    return counter.count + _STAMP_BYTES + 16 * len(model.signatures) + 8 * added  # names' numbers


def has_ample_room(found: Found) -> bool:
    """Whether the file surely fits, going by a bound on its size that takes no writing."""
    if (request := found.instance.request).most_bytes is None:
        return True
    model = _model(found)
    ops = [op for _, op in model.all_ops()]
    tensors = {tensor for op in ops for tensor in op.tensors}
    tables = sum(4 * len(t.name) + 12 * t.scale_count + _TABLE_BYTES for t in tensors)
    tables += _TABLE_BYTES * len(ops) + _STAMP_BYTES
    grown = max(_weights(model) - _weights(request.flow.model), 0)
    return _input_size(request) + grown + tables <= request.most_bytes


def _excess(found: Found) -> int:
    """By how much the file is too large. Writing it is slow, so bounds come first."""
    if has_ample_room(found) or is_unchanged(found):
        return 0
    request = found.instance.request
    assert request.most_bytes is not None
    if (least := _weights(_model(found))) > request.most_bytes:
        rest = _input_size(request) - _weights(request.flow.model)
        return least + max(rest, 0) - request.most_bytes
    return file_size(found) - request.most_bytes


def _model(found: Found) -> Model:
    assert found.marked is not None
    return found.marked.file.model


def _weights(model: Model) -> int:
    return weight_bytes(op for _, op in model.all_ops())


def _input_size(request: Request) -> int:
    assert request.source is not None
    return len(request.source.data)


class _Counter(io.RawIOBase):
    count = 0

    def write(self, data: "bytes | memoryview") -> int:  # type: ignore[override]
        self.count += len(data)
        return len(data)

    def tell(self) -> int:
        return self.count
