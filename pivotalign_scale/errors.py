"""Errors that the user can fix. The command line prints these as one message, without a traceback."""

import importlib
from types import ModuleType


class UserError(Exception):
    """Bad input or set-up. The message names the cause and the fix."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. Add the `{extra}` extra: pip install '.[{extra}]' in the checkout."
        ) from error
