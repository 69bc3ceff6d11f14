"""How a run that an earlier release wrote is read. A default can change freely, once its old value is listed here."""

from typing import Any

FORMAT = 6
DEFAULTS_BEFORE: dict[int, dict[str, Any]] = {
    4: {"views.eval_crop": 1.0},
    5: {"method.cluster_power": 1.0, "model.fit_positions": False, "model.whiten": False},
    6: {
        "model.anchor": False,
        "model.centre_pool": False,
        "model.layers": [],
        "model.pivot_vote": 0.0,
    },
}
"""By the format that came with a change. For a key that was new then, the value that gives the earlier behaviour."""


def earlier_defaults(run_format: int) -> dict[str, Any]:
    """Those that have changed since."""
    later = sorted((number for number in DEFAULTS_BEFORE if number > run_format), reverse=True)
    return {key: value for number in later for key, value in DEFAULTS_BEFORE[number].items()}


def migrate(settings: dict[str, Any], run_format: int) -> dict[str, Any]:
    """A stored config, as this release would have written it. It is changed in place."""
    for key, value in earlier_defaults(run_format).items():
        section, name = key.split(".")
        settings[section].setdefault(name, value)
    if run_format < 5 and settings["method"]["class_prior"] == "auto":
        settings["method"]["class_prior"] = "shrunk" if settings["model"]["freeze"] else "square_root"
    return settings
