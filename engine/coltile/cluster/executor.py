"""What Dask's two schedulers share as executors of jobs: each request becomes a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from coltile.cluster.graphs import Graph, Key
from coltile.plan.partition import Partition
from coltile.plan.schedule import Resources
from coltile.plan.sink import Sink


class GraphExecutor(ABC):
    """A `coltile.jobs.executor.Executor`, where the contracts are."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @abstractmethod
    def _compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]: ...

    @abstractmethod
    def _keep(
        self, graph: Graph, keys: Sequence[Key], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]: ...

    @abstractmethod
    def _stream(self, graph: Graph, keys: Sequence[Key]) -> Iterator[Any]: ...

    def feed(self, sink: Sink, groups: Sequence[Sequence[Partition]]) -> list[list[Any]]:
        graph = Graph(sink.name, self.resources.threads)
        keys = [graph.feed(sink, partitions, 1 / len(groups)) for partitions in groups]
        results = iter(self._compute(graph, list(chain.from_iterable(keys))))
        return [list(islice(results, len(group))) for group in keys]

    def keep(
        self, sink: Sink, partitions: Sequence[Partition], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        graph = Graph(sink.name, self.resources.threads)
        return self._keep(graph, graph.feed(sink, partitions), measure)

    def stream(self, sink: Sink, partitions: Sequence[Partition]) -> Iterator[Any]:
        graph = Graph(sink.name, self.resources.threads)
        return self._stream(graph, graph.feed(sink, partitions))

    def apply(self, name: str, function: Callable[[Any], Any], handles: Sequence[Any]) -> list[Any]:
        graph = Graph(name, self.resources.threads)
        return self._compute(graph, [graph.add(name, function, graph.refer(handle)) for handle in handles])
