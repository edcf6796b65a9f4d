"""Searches the heap without disturbing other threads."""

import functools
import gc
import itertools
import threading
from typing import Any, TypeVar

T = TypeVar("T")


def instances_of(base: type[T]) -> list[T]:
    """Return every live instance of a class, without running any of their code.

    `gc.get_objects` also lists the tuples that other threads are still building, and such a thread
    raises SystemError if it continues while the list exists. So the list is made, filtered and
    freed within one call of C code, during which no other thread runs.
    """
    objects: list[Any] = []
    is_subclass = functools.partial(type.__subclasscheck__, base)
    fill = map(objects.extend, itertools.starmap(gc.get_objects, [()]))
    select = itertools.compress(objects, map(is_subclass, map(type, objects)))
    clear = itertools.starmap(objects.clear, [()])
    results: list[Any] = list(itertools.chain(fill, select, clear))
    return results[1:-1]  # `fill` and `clear` each give None


def thread_locals() -> list[threading.local]:
    """Return every `threading.local` that can still be used.

    A collection that is under way in another thread leaves objects that it has cleared but not yet
    freed. Reading such a local crashes the interpreter. Only it lacks the tuple of its arguments.
    """
    found = instances_of(threading.local)
    return [local for local in found if tuple in map(type, gc.get_referents(local))]
