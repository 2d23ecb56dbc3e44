"""No child outlives a killed parent, and a worker's memory has a bound."""

import mmap
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tac_opt.base import MIB
from tac_opt.base.isolation import NativeError, Worker
from tac_opt.base.processes import run_to_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each tells a process's id through the pipe `fifo`, and then stays busy. PyDLL keeps the GIL.
STUCK = (
    "import ctypes, os; open({fifo!r}, 'w').write(str(os.getpid())); ctypes.PyDLL(None).sleep(600)"
)
PARENTS = {
    "worker": "from tac_opt.base.isolation import run_isolated; run_isolated(exec, {stuck!r})",
    "grandchild": """
from tac_opt.base.processes import child_process
from subprocess import PIPE
script = 'read -r go; sleep 600 & echo $! > "$0"; wait'
with child_process(['sh', '-c', script, {fifo!r}], stdin=PIPE) as child:
    child.stdin.close()
    child.wait()
""",
    "compiler": """
import pathlib, sys, types
from tac_opt.backends.compiler import Compiler
Compiler.run(types.SimpleNamespace(), [sys.executable, '-c', {stuck!r}], pathlib.Path(), 600)
""",
    "agent": """
from tac_opt.runtime.targets import hosted, target
hosted._program = lambda: {stuck!r}
hosted.LocalTarget(target.Patience(600, '')).system
""",
}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("kind", PARENTS)
def test_a_busy_child_ends_with_its_killed_parent(kind, tmp_path):
    os.mkfifo(fifo := str(tmp_path / "pid"))
    program = PARENTS[kind].format(fifo=fifo, stuck=STUCK.format(fifo=fifo))
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        child = int(Path(fifo).read_text())
        assert is_running(child)
        parent.kill()
    deadline = time.monotonic() + 60
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(child)


@pytest.mark.parametrize(
    ("script", "ending"),
    [("exit 3", "it stops with exit code 3"), ("kill -s TERM $$", "it crashes (Terminated)")],
)
def test_a_program_is_described_by_how_it_ended(script, ending):
    done = run_to_end(["sh", "-c", f"echo said; echo warned >&2; {script}"], 60)
    assert (done.ending, done.out, done.err, done.exceeded) == (ending, "said\n", "warned\n", None)


def test_a_program_that_is_too_slow_is_killed():
    assert run_to_end(["sleep", "600"], 0.05).exceeded == "time"


def test_a_worker_outlives_the_thread_that_started_it():
    with Worker(60) as worker:
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(worker.call(os.getpid)))).start()
        thread.join()
        assert seen == [worker.call(os.getpid)]


def fill(size):
    held = b"x" * size
    time.sleep(600)
    return len(held)


def map_and_reserve(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        reserved = mmap.mmap(-1, 1024 * MIB, mmap.MAP_PRIVATE)
        pages = len(mapped[:: mmap.PAGESIZE])
        time.sleep(0.1)
    return pages * mmap.PAGESIZE + len(reserved)


def test_a_worker_is_held_to_the_memory_that_it_fills(tmp_path):
    with (path := tmp_path / "weights").open("wb") as file:
        file.truncate(200 * MIB)
    with Worker(120, "folding", memory=150 * MIB) as worker:
        with pytest.raises(NativeError, match="folding needs more than 150 MiB of memory"):
            worker.call(fill, 200 * MIB)
        assert worker.call(map_and_reserve, path) == 1224 * MIB
