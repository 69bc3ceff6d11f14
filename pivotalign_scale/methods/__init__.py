"""The learning methods, and the parts that they are made of. The parts also work in another training loop."""

import numpy as np

from pivotalign_scale.config import Config
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.methods.base import Method
from pivotalign_scale.methods.comatch import CoMatch
from pivotalign_scale.methods.fixmatch import FixMatch
from pivotalign_scale.methods.pivotalign import PivotAlign

__all__ = ["Method", "create_method"]


def create_method(config: Config, label_counts: np.ndarray, ranks: Ranks) -> Method:
    kind = {"supervised": Method, "fixmatch": FixMatch, "comatch": CoMatch, "pivotalign": PivotAlign}[
        config.method.name
    ]
    return kind(config, label_counts, ranks).to(ranks.device)
