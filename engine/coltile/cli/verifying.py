"""`coltile verify`: read all of a store, and keep none of it."""

from collections.abc import Sequence

from coltile.cli.sites import Site
from coltile.plan.plan import Plan
from coltile.plan.sinks import Reduction
from coltile.plan.sources.source import Context
from coltile.present.text import escaped, plural
from coltile.readers import open_store


class _Read(Reduction):
    """Counts rows. Reading them is what checks the checksums, and the lengths and ranges of the codes."""

    name = "verify"

    def consume(self, block: Plan, span: range, context: Context) -> int:
        return sum(map(lambda batch: batch.rows, block.scan(span, context)))

    def merge(self, results: Sequence[int]) -> int:
        return sum(results)


def verify(path: str, site: Site) -> str:
    ds = open_store(path, **site.options)
    with site.connected():
        rows = min(ds._runner().reduce(_Read()))
    return f"{escaped(path)} is intact: {plural(rows, 'row')} of {plural(len(ds.schema), 'column')}"
