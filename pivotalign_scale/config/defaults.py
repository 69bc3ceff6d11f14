"""The `auto` settings that follow the data."""

import math
from typing import Any

from pivotalign_scale.config.recipes import validate
from pivotalign_scale.config.schema import Config


def fill_auto(config: Config, values: dict[str, Any]) -> Config:
    """Replace each setting that is still `auto` by its value here, given by dotted key."""
    settings = config.model_dump()
    for key, value in values.items():
        section, name = key.split(".")
        if settings[section][name] == "auto":
            settings[section][name] = value
    return validate(settings)


def follow_data(config: Config, *, classes: int, pool: int, labelled: int) -> Config:
    unlabelled_batch = config.train.batch_size * config.train.unlabelled_ratio
    aligned = config.method.name != "fixmatch" if config.method.align == "auto" else config.method.align
    pivots = classes * config.model.pivots_per_class
    return fill_auto(
        config,
        {
            "method.align": aligned,
            # Long enough to see each class about 80 times.
            "method.align_window": max(32, math.ceil(80 * classes / unlabelled_batch)),
            # More classes share the probability. Alignment makes a low threshold safe, and a low one learns sooner.
            "method.threshold": round(
                max(0.5, min(0.95, (0.75 if aligned else 0.95) - 0.125 * math.log10(classes / 10))), 3
            ),
            # An embedding on its pivot and orthogonal to the rest gets the same 94% at any class count.
            "method.temperature": round(1 / (2.8 + math.log(max(classes, 10) - 1)), 3),
            # Ten rows a pivot, but not many stale copies of one image.
            "method.bank_size": min(max(1280, 10 * pivots), pool),
            # Ten passes over the pool and the labels, and time for every class to form.
            "train.steps": max(
                1000, 25 * classes, 10 * pool // unlabelled_batch, 10 * labelled // config.train.batch_size
            ),
        },
    )
