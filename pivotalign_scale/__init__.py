"""Semi-supervised image classification with sub-class pivots.

The names of `api` load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pivotalign_scale.inference.deferred import import_after

if TYPE_CHECKING:
    from pivotalign_scale.api import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "Bank", "Config", "Evaluation", "Model", "Prediction", "Ranks", "UserError", "assign", "class_kernel",
    "cluster_labels", "contrastive_loss", "load", "load_config", "mean_positive", "own_similarities", "pivot_loss",
    "pivot_sums", "pseudo_label_loss", "scale_columns", "solve_potentials", "train",
]  # fmt: skip

# With this, `import pivotalign_scale` lets timm load our exports, whichever of the two is imported first.
import_after("timm", "pivotalign_scale.inference.timm_model")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("pivotalign_scale.api"), name)
