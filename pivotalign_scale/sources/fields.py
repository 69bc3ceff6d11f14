"""The image and label fields of other tools' shards and tables."""

from collections.abc import Collection
from typing import Any

from pivotalign_scale.errors import UserError


def choose_field(present: Collection[str], asked: str | None, usual: Collection[str]) -> str | None:
    """The field that the user named, or else the first usual one, in any letter case."""
    spelled = {name.lower(): name for name in present}
    return next((spelled[name] for name in ([asked.lower()] if asked else usual) if name in spelled), None)


def label_text(value: Any, location: str) -> str | None:
    """A class name, or None for what marks an unlabelled image: nothing, NaN or a negative number."""
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{location} has the label {value!r:.60}, which is not one class. Set --label-field.")
    text = "" if value is None else (f"{value:.15g}" if isinstance(value, float) else str(value)).strip()
    is_negative = text.startswith("-") and text[1:].isdecimal()
    return None if text in ("", "nan") or is_negative else text
