"""The learning methods, and the parts that they are made of. The parts also work in another training loop."""

import difflib

from pivotalign_scale.config import Config, Section
from pivotalign_scale.config.imports import find
from pivotalign_scale.config.recipes import validate
from pivotalign_scale.data.sampler import VIEW_NAMES
from pivotalign_scale.errors import UserError
from pivotalign_scale.methods.anchored import Anchored
from pivotalign_scale.methods.base import Method
from pivotalign_scale.methods.comatch import CoMatch
from pivotalign_scale.methods.fixmatch import FixMatch
from pivotalign_scale.methods.freematch import FreeMatch
from pivotalign_scale.methods.pivotalign import PivotAlign
from pivotalign_scale.methods.simmatch import SimMatch
from pivotalign_scale.methods.softmatch import SoftMatch

METHODS: dict[str, type[Method]] = {
    "supervised": Method,
    "fixmatch": FixMatch,
    "freematch": FreeMatch,
    "softmatch": SoftMatch,
    "comatch": CoMatch,
    "simmatch": SimMatch,
    "pivotalign": PivotAlign,
    "anchored": Anchored,
}


def find_method(config: Config) -> type[Method]:
    """The class that `method.name` names. Refuses the settings that are given, if they do not suit it."""
    name, is_anchored = config.method.name, config.model.freeze and config.model.anchor
    if name == "auto":
        name = "anchored" if is_anchored else "pivotalign"
    if ":" not in name and name not in METHODS:
        close = "".join(f"Did you mean '{one}'? " for one in difflib.get_close_matches(name, METHODS, n=1))
        raise UserError(
            f"Bad value {name!r} for 'method.name'. {close}Give {', '.join(METHODS)} or package.module:Class."
        )
    kind = METHODS.get(name) or find("method.name", name)
    if not (isinstance(kind, type) and issubclass(kind, Method) and issubclass(kind.Settings, Method.Settings)):
        raise UserError(
            f"method.name={name} must be a class derived from pivotalign_scale.Method, and its Settings from those of "
            "its parent."
        )
    if tuple(kind.views[:1]) != VIEW_NAMES[:1] or not set(kind.views) <= set(VIEW_NAMES):
        raise UserError(f"The views of {name} must begin with 'labelled', and be among {', '.join(VIEW_NAMES)}.")
    if kind.sums_pivots and not is_anchored:
        raise UserError(f"method.name={name} needs model.freeze=true and model.anchor=true.")
    method_settings(kind, config)
    return kind


def method_settings(kind: type[Method], config: Config, auto: dict[str, object] | None = None) -> Section:
    """Without the `auto` values, only what is given is checked. Other methods' keys are passed over."""
    foreign = {key for other in METHODS.values() for key in other.Settings.model_fields}
    foreign |= config.method.model_dump().keys() - config.method.model_fields_set
    foreign -= kind.Settings.model_fields.keys()
    given = {
        key: value
        for key, value in config.method.model_dump(exclude={"name", *foreign}).items()
        if value != "auto" or key not in (kind.Settings.model_fields if auto is None else auto)
    }
    defaulted = {key for key, field in kind.Settings.model_fields.items() if not field.is_required()}
    left_to_auto = {
        key: value for key, value in (auto or {}).items() if key not in defaulted - config.method.model_dump().keys()
    }
    return validate(left_to_auto | given, kind.Settings, "method.", partly=auto is None)
