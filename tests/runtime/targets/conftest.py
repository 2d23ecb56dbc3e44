import os

import pytest

from testkit.stand_in_phone import StandInPhone
from tests.resources import require


@pytest.fixture
def phone(tmp_path, monkeypatch):
    require(os.name == "posix", "a POSIX shell")
    made = StandInPhone(tmp_path / "phone")
    monkeypatch.setenv("PATH", f"{made.folder}:{os.environ['PATH']}")
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return made
