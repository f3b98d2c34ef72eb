"""The compact forms of `encodings`, made and widened on a GPU for all columns at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coltile.columns.column import Column
from coltile.columns.encodings import SPARSE_PERCENT, Encoded, gap_dtype, smallest_encoding
from coltile.kernels import Array, backend_for
from coltile.kernels.cuda import CudaBackend, encoding
from coltile.kernels.cuda.encoding import Form, Survey


def encoded_on(
    gpu: CudaBackend, codes: Mapping[str, tuple[Array, int]], others: Sequence[Column]
) -> tuple[dict[str, Encoded], dict[str, int | None], list[Column]]:
    """Bring columns to the host: `codes`, each given with its number of codes, in their smallest forms.

    Returns those forms, each column's `dominant_code`, and the `others` as they are. There is at least one row.
    """
    arrays = [array for array, _ in codes.values()]
    surveys = dict(zip(codes, encoding.survey(gpu, arrays), strict=True))
    dominants = {name: _dominant(survey, len(arrays[0])) for name, survey in surveys.items()}
    forms = [_form(*codes[name], None if dominants[name] is None else surveys[name]) for name in codes]
    plain = [array for column in others for array in column.arrays()]
    results = iter(encoding.encode(gpu, arrays + plain, forms + [Form("plain")] * len(plain)))
    encoded = {
        name: Encoded(form.encoding, next(results), form.fill) for name, form in zip(codes, forms, strict=True)
    }
    host = backend_for("cpu")
    return (
        encoded,
        dominants,
        [each.with_arrays([next(results)[0] for _ in each.arrays()], host) for each in others],
    )


def _dominant(survey: Survey, rows: int) -> int | None:
    return survey.code if 100 * (rows - survey.other_rows) >= SPARSE_PERCENT * rows else None


def _form(codes: Array, num_codes: int, survey: Survey | None) -> Form:
    if survey is None:
        return Form(smallest_encoding(len(codes), num_codes, None))
    gap_bytes = gap_dtype(survey.longest_gap).itemsize
    name = smallest_encoding(len(codes), num_codes, survey.other_rows * (gap_bytes + codes.itemsize))
    return Form(name, survey.code, survey.other_rows, gap_bytes) if name == "sparse" else Form(name)


def widened_on(
    gpu: CudaBackend, rows: int, codes: Sequence[tuple[Encoded, np.dtype[Any]]], others: Sequence[Column]
) -> tuple[list[Array], list[Column]]:
    """Upload checked codes as they are stored, and widen them to their dtypes. Host `others` go along."""
    plain = [(Encoded("plain", (array,)), array.dtype) for column in others for array in column.arrays()]
    outs = [gpu.xp.empty(rows, dtype) for _, dtype in (*codes, *plain)]
    encoding.widen(gpu, [encoded for encoded, _ in (*codes, *plain)], outs)
    results = iter(outs[len(codes) :])
    return outs[: len(codes)], [each.with_arrays([next(results) for _ in each.arrays()], gpu) for each in others]
