"""Share the blocks of a pass among threads. A pass can be far shorter than a task of Dask's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any


class Threads:
    """The caller is thread 0, and the others wait between passes. One caller at a time."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._orders = [SimpleQueue[Any]() for _ in range(count - 1)]
        for number, orders in enumerate(self._orders, 1):
            threading.Thread(target=_serve, args=(number, orders), name="coltile-train", daemon=True).start()

    def close(self) -> None:
        for orders in self._orders:
            orders.put(None)

    def map(self, function: Callable[[int, Any], Any], items: Sequence[Any]) -> list[Any]:
        """The function also gets the number of its thread. None is at work once this returns or raises."""
        results: list[Any] = [None] * len(items)
        waiting, done = list(reversed(range(len(items)))), SimpleQueue[BaseException | None]()

        def work(thread: int) -> None:
            try:
                for place in _popped(waiting):
                    results[place] = function(thread, items[place])
            finally:
                waiting.clear()

        helpers = self._orders[: max(len(items) - 1, 0)]
        for orders in helpers:
            orders.put((work, done))
        try:
            work(0)
        finally:
            errors = [done.get() for _ in helpers]
        for error in filter(None, errors):
            raise error
        return results


def _popped(items: list[int]) -> Iterator[int]:
    try:
        while True:
            yield items.pop()
    except IndexError:
        return


def _serve(number: int, orders: "SimpleQueue[Any]") -> None:
    while (order := orders.get()) is not None:
        work, done = order
        try:
            work(number)
        except BaseException as error:
            done.put(error)
        else:
            done.put(None)
        del order, work
