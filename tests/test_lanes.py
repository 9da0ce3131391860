import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memojax.lanes import read_ahead, run_in_lanes


@given(st.lists(st.integers(0, 4), max_size=6), st.integers(1, 3))
def test_every_item_is_taken_once_in_its_jobs_order_by_the_calling_thread(lengths, lanes):
    jobs, taken = [[(job, step) for step in range(length)] for job, length in enumerate(lengths)], []
    run_in_lanes(map(iter, jobs), lanes, lambda item: taken.append((item, threading.get_ident())))
    expected = [(item, threading.get_ident()) for item in itertools.chain(*jobs)]
    assert (taken if lanes == 1 else sorted(taken, key=lambda one: one[0][0])) == expected


def test_two_jobs_run_at_once_and_a_third_waits():
    meeting, live, seen = threading.Barrier(2, timeout=30), set(), []

    def job(name):
        live.add(name)
        meeting.wait()
        yield len(live)
        live.remove(name)

    run_in_lanes(map(job, "abcd"), 2, seen.append)
    assert len(seen) == 4
    assert max(seen) == 2


@pytest.mark.parametrize("where", ["job", "caller"])
def test_an_error_stops_the_other_jobs(where):
    def interrupt(item):
        if item == "stop":
            raise KeyboardInterrupt

    stopping = map(interrupt, ["stop"]) if where == "job" else iter(["stop"])
    unstarted = iter(["first"])
    with pytest.raises(KeyboardInterrupt):
        run_in_lanes([itertools.count(), stopping, unstarted], 2, interrupt)
    assert next(unstarted) == "first"


def test_two_threads_read_ahead_at_once_and_keep_the_order():
    meeting = threading.Barrier(2, timeout=60)

    def load(key):
        meeting.wait()
        return key

    assert list(read_ahead(load, range(6), threads=2)) == list(range(6))
