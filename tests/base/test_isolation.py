import os
import time

import pytest

from tac_opt.base import InputError, TimeLimitError
from tac_opt.base.isolation import NativeError, Worker


def refuse():
    raise InputError("not this one")


def crash():
    os.write(1, b"the last words\n")
    os.abort()


def test_a_worker_outlives_an_error_and_is_replaced_after_a_crash_or_a_hang():
    with Worker(1, "the tool") as worker:
        first = worker.call(os.getpid)
        with pytest.raises(InputError, match="not this one"):
            worker.call(refuse)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(NativeError, match=r"the tool crashed .*the last words"):
            worker.call(crash)
        with pytest.raises(TimeLimitError, match="did not finish in 1 s"):
            worker.call(time.sleep, 600)
        assert worker.call(os.getpid) != first
