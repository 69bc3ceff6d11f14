"""Label tables and lists of image names, as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from pivotalign_scale.errors import UserError

SEPARATORS = ",;\t|"
LIST_SEPARATOR = "\t"  # the one that no name holds
# Best first, and compared without case, spaces or punctuation.
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "imageid", "name", "id")
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
ROWS_SEARCHED_FOR_HEADER = 30
# What R, pandas and spreadsheets put in a cell that has no value.
NO_LABEL = {"NA", "N/A", "#N/A", "NaN", "nan", "NULL"}
FORMULA = re.compile(r"'*[=+\-@\t\r]")


class Row(NamedTuple):
    line: int
    path: str
    label: str


class _Columns(NamedTuple):
    separator: str
    header_line: int
    path: int
    label: int | None
    width: int


@dataclass(frozen=True)
class LabelTable:
    file: Path
    rows: list[Row]
    has_labels: bool
    """False for a plain list of names."""

    def error(self, row: Row, problem: str) -> UserError:
        return UserError(f"{self.file}, line {row.line}: {problem}")


def escape_cell(text: str) -> str:
    """Make a spreadsheet keep this as text, and not run it as a formula."""
    return f"'{text}" if FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def read_label_table(file: Path) -> LabelTable:
    """Read a table with path and label columns, or a list with one name a line."""
    text = _read_text(file)
    try:
        columns = _find_header(text, file) or _guess_columns(text, file)
        lines = [(line, cells) for line, cells in _split(text, columns.separator) if line > columns.header_line]
    except csv.Error as error:
        raise UserError(f"{file} is not a CSV file or a list of names: {error}.") from error
    table = LabelTable(file, [], has_labels=columns.label is not None)
    for line, cells in lines:
        label = _cell(cells, columns.label)
        row = Row(line, _cell(cells, columns.path), "" if label in NO_LABEL else label)
        if "\n" in row.path + row.label:
            raise table.error(row, "a quotation mark on or above this line is never closed.")
        if "".join(cells[columns.width :]).strip():
            raise table.error(row, f"it has more cells than the {columns.width} columns. Put quotes around such text.")
        if row.label and not row.path:
            raise table.error(row, f"the label {row.label!r} has no path beside it.")
        repeats_header = columns.header_line and _header_key(row.path) in PATH_HEADERS  # in files that were joined
        if row.path and not repeats_header:
            table.rows.append(row)
    if not table.rows:
        raise UserError(f"{file} names no images. Give one name a line, or the columns path and label.")
    return table


def _read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise UserError(f"{file} is not a text file. Save it as CSV UTF-8.")
    return str(text)


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if "".join(cells).strip())


def _cell(cells: list[str], column: int | None) -> str:
    return unescape_cell(cells[column].strip()) if column is not None and column < len(cells) else ""


def _header_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _column(cells: list[str], headers: tuple[str, ...]) -> int | None:
    keys = [_header_key(cell) for cell in cells]
    return next((keys.index(header) for header in headers if header in keys), None)


def _find_header(text: str, file: Path) -> _Columns | None:
    """The row that most surely is the header. A title above it may use the same words."""
    found = []
    for separator in SEPARATORS:
        for line, cells in islice(_split(text, separator), ROWS_SEARCHED_FOR_HEADER):
            path, label = _column(cells, PATH_HEADERS), _column(cells, LABEL_HEADERS)
            if path is not None:
                others = [column for column, cell in enumerate(cells) if cell.strip() and column != path]
                doubt = label is None, not others, line
                if label is None and len(others) == 1:  # such as `file,species`
                    label = others[0]
                found.append((doubt, _Columns(separator, line, path, label, len(cells)), others))
    if not found:
        return None
    _, columns, others = min(found, key=lambda candidate: candidate[0])
    if columns.label is not None:
        return columns
    if others:
        raise UserError(
            f"{file}, line {columns.header_line}: it has no column named label. Rename the one with the classes."
        )
    return columns if columns.width > 1 else columns._replace(separator=LIST_SEPARATOR)


def _guess_columns(text: str, file: Path) -> _Columns:
    """With no header, it is path then label if one separator splits every line."""
    for separator in SEPARATORS:
        rows = [cells for _, cells in islice(_split(text, separator), 1000)]
        if rows and all(len(cells) > 1 for cells in rows):
            if any("".join(cells[2:]).strip() for cells in rows):
                raise UserError(f"{file} has several columns and no known header. Name two of them path and label.")
            return _Columns(separator, 0, 0, 1 if any(cells[1].strip() for cells in rows) else None, 2)
    return _Columns(LIST_SEPARATOR, 0, 0, None, 1)
