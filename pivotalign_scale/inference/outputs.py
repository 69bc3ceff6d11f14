"""The files that the commands write: whole or not at all, and by the main rank alone."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pivotalign_scale.errors import UserError
from pivotalign_scale.run_folder.files import replacing, writing
from pivotalign_scale.shards import escape_cell


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    with writing(path):
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a folder or a device. Give the name of a file to write.")
    with replacing(path.resolve()) as draft, draft.open("wb") as file:
        yield file


def csv_lines(rows: Iterable[Iterable[str]]) -> bytes:
    """Always valid UTF-8, and no cell that a spreadsheet would run."""
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
