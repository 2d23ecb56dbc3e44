"""The process that runs and times files, on this machine or on a board.

It is sent as source with the few modules that it imports, keeps files in memory, and ends when its
input does. So a board needs only LiteRT, and nothing stays behind there.
"""

from __future__ import annotations

import faulthandler
import math
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tac_opt.runtime.engines import DeviceUnavailable, GpuModel, Interpreted, RuntimeFailure
from tac_opt.runtime.targets import wire

if TYPE_CHECKING:
    from tac_opt.base import Array

_GRACE_SECONDS = 5  # the caller gives up first; this ends an agent that it can no longer reach
_WARM_UP_CALLS = 2


class _Loaded:
    """A `Job`, as the fields of a message."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._calls, self._timed = job["calls"], job["calls"][: job["timed"]]
        self._calls_made, self._seconds = 0, 0.0
        self._engine: Interpreted | GpuModel
        if "GPU" in job["accelerators"]:
            threads = job["threads"] * ("CPU" in job["accelerators"])
            try:
                self._engine = GpuModel(job["content"], threads, job["float16"])
            except ImportError:
                raise DeviceUnavailable("its LiteRT is too old to have a GPU accelerator") from None
        else:
            self._engine = Interpreted(job["content"], job["threads"])
            self._engine.stateful = job["stateful"]

    @property
    def division(self) -> list[int]:
        return self._engine.division if isinstance(self._engine, GpuModel) else []

    def run(self) -> list[list[Array]]:
        start = time.perf_counter()
        results = [self._call(call) for call in self._calls]
        self._seconds = (time.perf_counter() - start) * len(self._timed) / len(self._calls)
        return results

    def batcher(self, seconds: float, copies: bool) -> Callable[[], float]:
        """Warms up. The result makes a batch of about that length, and gives its mean in µs."""

        def one_pass() -> object:
            return [self._call(call) for call in self._timed]

        work: Callable[[], object] = one_pass
        if not copies and isinstance(self._engine, Interpreted):
            work = self._engine.repeater(self._timed[0]["inputs"])
            self._calls_made += 1

        def batch(size: int) -> float:
            start = time.perf_counter()
            for _ in range(size):
                work()
            self._seconds = (time.perf_counter() - start) / size
            return self._seconds * 1e6

        if self._calls_made < _WARM_UP_CALLS:
            batch(1)
        if self._seconds < seconds:
            batch(1)  # a short call's first time says little of the rest
        size = math.ceil(seconds / max(self._seconds, 1e-7))
        return lambda: batch(size)

    def _call(self, call: dict[str, Any]) -> list[Array]:
        self._calls_made += 1
        if isinstance(engine := self._engine, GpuModel):
            return engine(call["inputs"], call["signature"])
        engine.invoke(call["subgraph"], dict(zip(call["fed"], call["inputs"], strict=True)))
        return [engine.read(call["subgraph"], tensor) for tensor in call["read"]]


def _answer(request: dict[str, Any], loaded: dict[int, _Loaded]) -> dict[str, Any]:
    for number in loaded.keys() - set(request["keep"]):
        del loaded[number]
    if "load" in request:
        loaded[request["load"]] = _Loaded(request["job"])
        return {}
    if "run" in request:
        return {"outputs": loaded[request["run"]].run()}
    if "divide" in request:
        return {"division": loaded[request["divide"]].division}
    pace = request["pace"]
    batchers = [loaded[n].batcher(pace["batch_seconds"], pace["copies"]) for n in request["time"]]
    rounds: list[list[float]] = []
    end = time.perf_counter() + pace["seconds"]
    while len(rounds) < pace["rounds"] or time.perf_counter() < end:
        rounds.append([batch() for batch in batchers])
    return {"times": list(zip(*rounds, strict=True))}


def _listen(requests: SimpleQueue[dict[str, Any]]) -> None:
    try:
        while True:
            requests.put(wire.receive(sys.stdin.buffer))
    finally:
        os._exit(0)  # also in the middle of a call, and without destructors, which can hang


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever native code prints belongs in the log
    import ai_edge_litert.interpreter  # noqa: F401 (fails early if LiteRT is missing)

    answers.write(b"\n" + wire.GREETING + b"\n")
    wire.send(answers, {"system": f"{platform.machine()} with LiteRT {version('ai-edge-litert')}"})
    requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    loaded: dict[int, _Loaded] = {}
    while True:
        request = requests.get()
        if request["seconds"] is not None:
            faulthandler.dump_traceback_later(request["seconds"] + _GRACE_SECONDS, exit=True)
        try:
            answer = _answer(request, loaded)
        except RuntimeFailure as error:
            answer = {"failure": str(error), "on_gpu": isinstance(error, DeviceUnavailable)}
        faulthandler.cancel_dump_traceback_later()
        wire.send(answers, answer)


def run_as_program() -> None:
    """Answers requests until its input ends. The last line of its log says why it failed."""
    try:
        _serve()
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
