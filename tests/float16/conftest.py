from functools import partial

import pytest

from tests.float16.judging import error_on, local_target
from tests.resources import use_float16_gpu


@pytest.fixture(scope="package")
def float16_gpu():
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_float16_gpu(monkeypatch)
        target = local_target()
        assert target.has_float16  # which starts it with that driver
    with target:
        yield target


@pytest.fixture
def real_error(float16_gpu):
    return partial(error_on, float16_gpu)
