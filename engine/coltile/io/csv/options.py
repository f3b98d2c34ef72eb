"""What the user says of CSV files."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coltile.errors import ArgumentError
from coltile.errors.remedies import must_be
from coltile.limits import whole_number

_ONE_LINE = re.compile(r"[^\r\n]+")


@dataclass(frozen=True)
class CsvOptions:
    """The options of `import_csv`. None leaves one to be found."""

    separator: str | None
    quote: str | None
    decimal: str | None
    header: bool | None
    skip_rows: int | None
    encoding: str
    null_values: tuple[str, ...] | None
    types: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.separator is not None and not (
            isinstance(self.separator, str) and _ONE_LINE.fullmatch(self.separator)
        ):
            raise ArgumentError(must_be("separator", "text such as ';'", self.separator))
        if self.quote not in (None, "") and not self._is_mark(self.quote):
            wanted = "one punctuation mark that is not in the separator, or '' for none"
            raise ArgumentError(must_be("quote", wanted, self.quote))
        if self.decimal not in (None, ".", ","):
            raise ArgumentError(must_be("decimal", "'.' or ','", self.decimal))
        if self.header is not None and not isinstance(self.header, bool):
            raise ArgumentError(f"header must be True, False or None, not {self.header!r}")
        if self.skip_rows is not None:
            whole_number("skip_rows", self.skip_rows, 0)
        if not all(isinstance(value, str) for value in self.null_values or ()):
            raise ArgumentError(f"null_values must be strings, not {self.null_values!r}")
        if not isinstance(self.types, Mapping):
            raise ArgumentError(f"types must map column names to types, not {self.types!r}")
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError) as error:
            raise ArgumentError(must_be("encoding", "a name such as 'cp1252'", self.encoding)) from error

    def _is_mark(self, quote: object) -> bool:
        return quote in list(string.punctuation) and str(quote) not in (self.separator or "")
