"""Passes inputs through stages, of which those on different devices run at the same time."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Job = TypeVar("Job")


@dataclass(frozen=True)
class Stage(Generic[Job]):
    """One step that each job goes through."""

    device: Hashable  # which runs one stage at a time
    run: Callable[[Job], None]
    after: int  # the stage that must be done with one job before this one starts the next


def stream(
    stages: Sequence[Stage[Job]], jobs: Iterator[Job], depth: int
) -> Generator[Job, None, None]:
    """Yields the finished jobs in order, with at most `depth` of them under way.

    An error, in a stage or in `jobs`, is raised after the jobs before it. If the caller stops
    early, the jobs under way are still finished, so that state never holds half of one.
    """
    line = _Line(stages)
    devices = dict.fromkeys(stage.device for stage in stages)
    workers = [threading.Thread(target=line.work, args=[d], daemon=True) for d in devices]
    for worker in workers:
        worker.start()
    try:
        while line.jobs or line.takes_more:
            if line.takes_more and len(line.jobs) < depth and not line.has_result:
                line.take(jobs)
            elif line.wait_for_result():
                yield line.pop()
            else:
                break
        if line.error is not None:
            raise line.error
    finally:
        line.end_at(line.taken)
        for worker in workers:
            worker.join()


class _Line(Generic[Job]):
    """Jobs are numbered as they come. Each stage takes them in that order."""

    def __init__(self, stages: Sequence[Stage[Job]]) -> None:
        self._stages, self._changed = stages, threading.Condition()
        self.jobs: deque[Job] = deque()
        self.error: BaseException | None = None
        # How many were taken, and how many each stage finished.
        self._done = [0] * (len(stages) + 1)
        self._returned, self._end = 0, math.inf

    @property
    def taken(self) -> int:
        return self._done[0]

    @property
    def takes_more(self) -> bool:
        return self.taken < self._end

    @property
    def has_result(self) -> bool:
        return self._done[-1] > self._returned

    def take(self, jobs: Iterator[Job]) -> None:
        try:
            job = next(jobs)
        except StopIteration:
            self.end_at(self.taken)
        except Exception as error:
            self.end_at(self.taken, error)
        else:
            with self._changed:
                self.jobs.append(job)
                self._done[0] += 1
                self._changed.notify_all()

    def end_at(self, number: int, error: BaseException | None = None) -> None:
        with self._changed:
            if number < self._end:
                self._end, self.error = number, error
            self._changed.notify_all()

    def wait_for_result(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.has_result or self._returned >= self._end)
            return self.has_result

    def pop(self) -> Job:
        with self._changed:
            self._returned += 1
            return self.jobs.popleft()

    def work(self, device: Hashable) -> None:
        """A device turns to its earliest stage that has a job, so that the others never run dry."""
        stages = [number for number, stage in enumerate(self._stages) if stage.device == device]
        while True:
            with self._changed:
                while not (ready := [number for number in stages if self._is_ready(number)]):
                    if self._done[stages[-1] + 1] >= self._end:
                        return
                    self._changed.wait()
                number = self._done[ready[0] + 1]
                job = self.jobs[number - self._returned]
            try:
                self._stages[ready[0]].run(job)
            except BaseException as error:
                self.end_at(number, error)
                continue
            with self._changed:
                self._done[ready[0] + 1] += 1
                self._changed.notify_all()

    def _is_ready(self, stage: int) -> bool:
        following = self._done[stage + 1]
        is_free = self._done[self._stages[stage].after + 1] >= following
        return is_free and following < min(self._done[stage], self._end)
