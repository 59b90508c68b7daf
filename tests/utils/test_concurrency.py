import os

import pytest

from mucosa.utils.concurrency import map_in_processes


def test_map_in_processes_keeps_the_order_and_raises_the_error_of_a_worker():
    results = map_in_processes(int, [*map(str, range(20)), "text"], 2)
    assert [next(results) for _ in range(20)] == list(range(20))
    with pytest.raises(ValueError, match="text"):
        next(results)


def test_map_in_processes_reports_a_worker_that_exits():
    with pytest.raises(OSError, match="exited with code 3"):
        list(map_in_processes(os._exit, [3], 2))
