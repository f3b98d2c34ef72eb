"""The compact forms of `encodings`, made and widened on a GPU for all columns at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coltile.columns.column import Column
from coltile.columns.encoding import cuda as encoding
from coltile.columns.encoding.encodings import Encoded, Form, Survey, most_others, smallest_form
from coltile.devices import Array, backend_for
from coltile.devices.cuda import CudaBackend


def encoded_on(
    gpu: CudaBackend, codes: Mapping[str, tuple[Array, int]], others: Sequence[Column]
) -> tuple[dict[str, Encoded], dict[str, Survey | None], list[Column]]:
    """Bring columns to the host: `codes`, each given with its number of codes, in their smallest forms.

    Returns those forms, the surveys of the dominant codes, and the `others` as they are. There is a row.
    """
    arrays = [array for array, _ in codes.values()]
    found, most = zip(codes, encoding.survey(gpu, arrays), strict=True), most_others(len(arrays[0]))
    surveys = {name: survey if survey.other_rows <= most else None for name, survey in found}
    forms = [smallest_form(*codes[name], surveys[name]) for name in codes]
    plain = [array for column in others for array in column.arrays()]
    results = iter(encoding.encode(gpu, arrays + plain, forms + [Form("plain")] * len(plain)))
    encoded = {
        name: Encoded(form.encoding, next(results), form.fill) for name, form in zip(codes, forms, strict=True)
    }
    host = backend_for("cpu")
    return (
        encoded,
        surveys,
        [each.with_arrays([next(results)[0] for _ in each.arrays()], host) for each in others],
    )


def widened_on(
    gpu: CudaBackend, rows: int, codes: Sequence[tuple[Encoded, np.dtype[Any]]], others: Sequence[Column]
) -> tuple[list[Array], list[Column]]:
    """Upload checked codes as they are stored, and widen them to their dtypes. Host `others` go along."""
    plain = [(Encoded("plain", (array,)), array.dtype) for column in others for array in column.arrays()]
    outs = [gpu.xp.empty(rows, dtype) for _, dtype in (*codes, *plain)]
    encoding.widen(gpu, [encoded for encoded, _ in (*codes, *plain)], outs)
    results = iter(outs[len(codes) :])
    return outs[: len(codes)], [each.with_arrays([next(results) for _ in each.arrays()], gpu) for each in others]
