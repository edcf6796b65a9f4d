"""A search of the heap can meet objects that the collector has cleared, and not yet freed."""

import gc
import threading
import weakref

import numpy as np

from tensorvitals.core.utils.heap import instances_of, thread_locals


class Marked(threading.local):
    pass


def test_a_cleared_thread_local_is_left_out():
    seen = []

    def search(_):
        for found in (instances_of(threading.local), thread_locals()):
            seen.append(sum(type(local) is Marked for local in found))

    live = Marked()
    gc.collect()
    gc.disable()
    try:
        # The local is cleared first. Clearing the list then frees the array, which starts a search.
        garbage = Marked()
        cycle = [garbage, np.zeros(1)]
        cycle.append(cycle)
        reference = weakref.ref(cycle[1], search)
        del garbage, cycle
        gc.collect()
    finally:
        gc.enable()
    assert reference() is None
    assert seen == [2, 1]
    assert any(local is live for local in thread_locals())
