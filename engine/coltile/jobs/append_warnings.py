"""Say what an append has lost: one warning for each kind of loss, with the worst columns first."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from coltile.columns.arrow import column_from_arrow, host_array
from coltile.errors import warn
from coltile.errors.remedies import Message, Remedy
from coltile.io.store.manifest import Manifest
from coltile.kernels import backend_for
from coltile.ops.comparing import shown
from coltile.ops.losses import Loss
from coltile.plan.sources.store import StoreSource
from coltile.types.bins import FeatureBins
from coltile.types.schema import Schema

_LISTED_COLUMNS = 8
_STRAY_SHARE = 0.001
"""Any new rows have a few values beyond those of a sample. Up to this share, that is no news."""
_CROWDED_SHARE, _USUAL_SHARE, _LEAST_CROWD_ROWS = 0.5, 0.05, 20
_GROWTH = 2
_REFIT = "fit new bins to all rows, and replace the column with an update"

Finding = tuple[int, str]
"""A number of rows, and the words for it."""


def warn_of_losses(
    losses: Mapping[str, Loss], schema: Schema, rows: int, stored: StoreSource, extend: bool
) -> None:
    lacking = {name: (loss.unseen, _unseen(name, loss)) for name, loss in losses.items() if loss.unseen}
    if as_other := [lacking.pop(name) for name in list(lacking) if schema.bins[name].other]:
        opening = f"of {rows:,} new rows, some have labels that the store's bins lack, and get the code for others"
        warn(f"{opening}: {_listed(as_other)}")
    if unseen := list(lacking.values()):
        extensible = not extend and any(schema.bins[name].categorical for name in lacking)
        remedy = Message(Remedy("new_categories", "extend"), " gives new labels codes") if extensible else _REFIT
        opening = f"of {rows:,} new rows, some have labels that the store's bins lack, which count as missing"
        warn(Message(f"{opening}: {_listed(unseen)}; ", remedy))
    gaps = [finding for name, loss in losses.items() for finding in _gaps(name, loss, rows, stored)]
    coded = [
        (loss.missing, f"{loss.missing:,} in {name!r}")
        for name, loss in losses.items()
        if loss.missing and not schema.bins[name].other
    ]
    if extend and coded:
        opening = (
            f"of {rows:,} new rows, some came with the missing code, and labels that it hides cannot get new codes"
        )
        warn(f"{opening}: {_listed(coded)}; append the raw rows")
    elif gaps:
        opening = f"of {rows:,} new rows, far more than before have the missing code"
        warn(f"{opening}, which may hide labels that the bins lack: {_listed(gaps)}; append the raw rows to know")
    outside = [
        finding
        for name, loss in losses.items()
        for finding in (*_outside(name, loss, schema.bins[name], rows), *_crowded(name, loss, rows, stored))
    ]
    if outside:
        opening = (
            f"of {rows:,} new rows, some lie outside the range that the bins were fitted on, and share an end bin"
        )
        warn(f"{opening}: {_listed(outside)}; {_REFIT}")


def warn_of_earlier_rows(old: Manifest, new: Schema) -> None:
    """A label that an earlier save has lost is missing in its rows, and has a code in the new ones."""
    grown = [name for name, feature in old.schema.bins.items() if feature.num_codes < new.bins[name].num_codes]
    if old.parts and (names := [name for name in grown if not old.schema.lineage_of(name).covered]):
        listed = _listed([(0, repr(name)) for name in names])
        warn(f"earlier rows may have had the labels that now get codes in {listed}, and stay missing; {_REFIT}")


def _listed(findings: Sequence[Finding]) -> str:
    worst = sorted(findings, key=lambda finding: -finding[0])[:_LISTED_COLUMNS]
    more = len(findings) - len(worst)
    return ", ".join(words for _, words in worst) + (f" and {more:,} more" if more else "")


def _unseen(name: str, loss: Loss) -> str:
    (labels,) = loss.examples
    column = column_from_arrow(labels, labels.type, backend_for("cpu"))
    return f"{loss.unseen:,} in {name!r} (such as {', '.join(shown(column, row) for row in range(len(column)))})"


def _outside(name: str, loss: Loss, feature: FeatureBins, rows: int) -> Iterator[Finding]:
    # A discrete feature's range is exact.
    if (count := loss.below + loss.above) > (_STRAY_SHARE * rows if feature.values is None else 0):
        ends = column_from_arrow(host_array(feature.extent, type=feature.type), feature.type, backend_for("cpu"))
        yield count, f"{count:,} in {name!r} (fitted from {shown(ends, 0)} to {shown(ends, 1)})"


def _crowded(name: str, loss: Loss, rows: int, stored: StoreSource) -> Iterator[Finding]:
    """Without the range or the values, the sign is an end bin that has most new rows and few of the first."""
    count, end = max((loss.first_bin, "first"), (loss.last_bin, "last"))
    if count > _CROWDED_SHARE * rows and count >= _LEAST_CROWD_ROWS and stored.chunks:
        code = 1 if end == "first" else stored.schema.bins[name].num_codes - 1
        if _earlier_share(stored, name, code) < _USUAL_SHARE:
            yield count, f"up to {count:,} in the {end} bin of {name!r}"


def _gaps(name: str, loss: Loss, rows: int, stored: StoreSource) -> Iterator[Finding]:
    """Without the values, the sign of lost labels is a missing code that has become much more common."""
    is_many = loss.missing >= max(_LEAST_CROWD_ROWS, _STRAY_SHARE * rows) and stored.chunks
    if is_many and loss.missing > _GROWTH * rows * _earlier_share(stored, name, 0):
        yield loss.missing, f"{loss.missing:,} in {name!r}"


def _earlier_share(stored: StoreSource, name: str, code: int) -> float:
    """In the store's first part."""
    codes = stored.narrow([name]).part(0, backend_for("cpu")).column(name).values
    return float(np.mean(codes == code))
