"""Refuse a file whose last row sums up the others."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.errors import DataError
from coltile.types.dtypes import NUMBERS, kind_of

_LABEL = r"(?i)^\s*(grand )?(total[es]?|totaal|sum|summe|somme|gesamt|insgesamt|итого|合计|合計):?\s*$"
_LEAST_TERMS = 5
"""Fewer numbers add up to the next one too often by chance, as do those of both signs."""


def refusing_totals(batches: Iterable[pa.RecordBatch], schema: pa.Schema, shown: str) -> Iterator[pa.RecordBatch]:
    """The same batches. Totals show by a label that no other row has, or by half of their numbers."""
    numeric = [field.name for field in schema if kind_of(field.type) in NUMBERS]
    first_text = next((field.name for field in schema if kind_of(field.type) == "text"), None)
    sums, terms, last = np.zeros((3, len(numeric)))
    labels, ends_in_label, row = 0, False, None
    for batch in batches:
        for place, name in enumerate(numeric):
            sizes = np.abs(batch[name].to_numpy(zero_copy_only=False), dtype=float)
            with np.errstate(over="ignore"):
                sums[place] += np.nansum(sizes)
            terms[place] += np.count_nonzero(sizes > 0)
            last[place] = sizes[-1] if np.isfinite(sizes[-1]) else 0
        if first_text is not None:
            labelled = pc.match_substring_regex(batch[first_text].cast(pa.string()), _LABEL)
            labels, ends_in_label = labels + labelled.true_count, labelled[-1].as_py()
        row = batch[-1:].columns[:5]
        yield batch
    summed = np.isclose(sums / 2, last, rtol=1e-7, atol=0) & (terms > _LEAST_TERMS)
    if row and last.any() and ((labels == 1 and ends_in_label) or 2 * summed.sum() >= np.count_nonzero(last)):
        values = ", ".join(column.cast(pa.string())[0].as_py() or "" for column in row)[:80]
        raise DataError(f"the last row of {shown}, {values!r}, looks like totals: delete it, or else move it up")
