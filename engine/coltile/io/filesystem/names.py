"""What the name of a file says about its format."""

import re

from coltile.errors import warn
from coltile.io.filesystem.files import Location

CSV_NAME = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
_OTHER_NAME = re.compile(r"\.(arrow|feather|ipc|orc|avro|json|jsonl|xlsx|h5|npy|npz|pkl)$", re.IGNORECASE)


def warn_of_parquet_name(folder: Location) -> None:
    """A folder of Parquet files may be named like one of them, as Spark's often are."""
    if match := CSV_NAME.search(folder.path) or _OTHER_NAME.search(folder.path):
        warn(
            f"{folder} is written as a folder of Parquet files, and not as a {match[0]} file: give it another name"
        )


def warn_of_store_name(store: Location) -> None:
    """Other programs would call a store that is named like one of their files corrupt."""
    if match := next(
        filter(None, (each.search(store.path) for each in (PARQUET_NAME, CSV_NAME, _OTHER_NAME))), None
    ):
        warn(
            f"{store} is saved as a coltile store, a folder that only open_store() reads, and not as a {match[0]} "
            "file: use write_parquet() for other programs, or give the store another name"
        )
