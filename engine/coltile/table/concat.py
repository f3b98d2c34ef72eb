"""Put batches end to end, or side by side."""

from collections.abc import Iterable, Sequence

from coltile.columns.arrow import concat_columns
from coltile.columns.bundles import Member, bundle_features, by_bundle
from coltile.columns.column import Column
from coltile.columns.encodings import dominant_code
from coltile.errors import DataError
from coltile.table.batch import Batch, Entry


def check_same_rows(counts: Iterable[object]) -> None:
    """Refuse blocks of columns that came out of the same plan with different rows."""
    if len(set(counts)) > 1:
        raise DataError("two passes over the same rows disagree: is a user's function not deterministic?")


def side_by_side(blocks: Sequence[Batch]) -> Batch:
    """Blocks of columns over the same rows as one batch."""
    check_same_rows(block.rows for block in blocks)
    entries = {name: entry for block in blocks for name, entry in block.entries.items()}
    bins = {name: feature for block in blocks for name, feature in block.bins.items()}
    return Batch(blocks[0].backend, blocks[0].rows, entries, bins)


def concat(batches: Sequence[Batch]) -> Batch:
    """Batches of one schema end to end, in memory that keeps none of them alive."""
    first = batches[0]
    plain, shared = by_bundle(first.entries, first.entries)
    entries: dict[str, Entry] = {}
    for name in plain:
        columns = [entry for batch in batches if isinstance(entry := batch.entries[name], Column)]
        if len(columns) == len(batches):
            entries[name] = concat_columns(columns)
    for member, names in shared:
        parts = [batch.entries[names[0]] for batch in batches]
        columns = [part.column for part in parts if isinstance(part, Member) and part.bundle == member.bundle]
        if len(columns) == len(batches):
            entries |= dict.fromkeys(names, Member(concat_columns(columns), member.bundle))
    entries |= _bundled_anew(batches, [name for name in first.entries if name not in entries])
    rows = sum(batch.rows for batch in batches)
    return Batch(first.backend, rows, {name: entries[name] for name in first.entries}, first.bins)


def _bundled_anew(batches: Sequence[Batch], names: Sequence[str]) -> dict[str, Entry]:
    """Concatenate features that the batches bundle differently, and bundle them again over all the rows."""
    backend = batches[0].backend
    parts = [batch.columns(names) for batch in batches]
    columns = {name: concat_columns([part[name] for part in parts]) for name in names}
    del parts
    codes = {name: backend.download(column.values) for name, column in columns.items()}
    entries: dict[str, Entry] = dict(columns)
    for bundle, stored in bundle_features(codes, {name: dominant_code(array) for name, array in codes.items()}):
        entries |= dict.fromkeys(bundle.slots, Member(Column.of(backend, backend.upload(stored)), bundle))
    return entries
