import gc
import os
from collections import defaultdict
from itertools import count

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from tac_opt.checking.inspection import Inspection, Inspector
from tac_opt.cli import cli
from tac_opt.float16.survey import Survey
from testkit.stand_in_phone import StandInPhone
from tests.resources import require

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow"):
        return
    counters, quick, slow = defaultdict(count), [], []
    for item in items:
        is_slow = "slow" in item.keywords or (
            "sampled" in item.keywords and next(counters[item.function]) % 5
        )
        (slow if is_slow else quick).append(item)
    config.hook.pytest_deselected(items=slow)
    items[:] = quick


def pytest_collection_finish():
    """Or else each full collection walks through all the modules and tests again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def unchecked(request, monkeypatch):
    """Tests judge deployed files themselves, and the default check would repair what they seek."""
    if "checks" not in request.keywords:
        monkeypatch.setattr(Inspector, "inspect", lambda *_: Inspection([], []))


@pytest.fixture
def unrepaired(monkeypatch):
    """The plan misses what float16 does, so that a real run must find it."""
    monkeypatch.setattr(Survey, "_is_plainly_safe", True)


@pytest.fixture
def phone(tmp_path, monkeypatch):
    require(os.name == "posix", "a POSIX shell")
    made = StandInPhone(tmp_path / "phone")
    monkeypatch.setenv("PATH", f"{made.folder}:{os.environ['PATH']}")
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return made


@pytest.fixture
def command():
    """Runs the command line in this process. A traceback fails the test."""

    def invoke(*arguments, **options):
        arguments = [str(argument) for argument in arguments]
        return CliRunner().invoke(cli, arguments, catch_exceptions=False, **options)

    return invoke
