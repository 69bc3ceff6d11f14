"""Distribution alignment: scale the predictions so that, over time, the classes get their shares."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pivotalign_scale.config import Config, Positive
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.methods.base import DataInfo
from pivotalign_scale.models import Tensors

ClassPrior = Literal["shrunk", "square_root", "tempered", "uniform", "labelled"] | list[Positive]
# How far the logarithms of a model's class frequencies stray on a balanced pool.
CHANCE_DEVIATION = 0.3
# The same for an anchored model, which strays less.
EVEN_DEVIATION = 0.2
# Trusting the frequencies fully would let a weak class die out.
MOST_TRUST = 0.9


class Aligned(NamedTuple):
    probabilities: Tensor
    prior: Tensor
    strength: Tensor | float
    """How far the prior may be enforced: under 1 where it follows the model's own frequencies closely."""
    state: Tensors
    """For `Targets.state`."""


class Alignment(nn.Module):
    history: Tensor
    fixed_prior: Tensor

    def __init__(self, prior: ClassPrior, window: int, is_on: bool, data: DataInfo, ranks: Ranks) -> None:
        super().__init__()
        self.prior, self.is_on, self.ranks = prior, is_on, ranks
        # The decay that gives the same mean age as a plain window.
        self.decay = 1 - 2 / (window + 1)
        self.register_buffer("history", torch.zeros(data.classes))
        self.register_buffer("fixed_prior", _shares(_fixed_prior(prior, data)))

    def forward(self, logits: Tensor) -> Aligned:
        probabilities = logits.softmax(1)
        history = self.decay * self.history + self.ranks.sum(probabilities.sum(0))
        running_mean = _shares(history).clamp_min(1e-8)
        prior, strength = self._prior(running_mean)
        if self.is_on:
            probabilities = _shares(probabilities * (prior / running_mean))
        return Aligned(probabilities, prior, strength, {"alignment.history": history})

    def _prior(self, frequencies: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.prior == "shrunk":
            return _shrunk(frequencies)
        if self.prior == "tempered":
            return _tempered(frequencies), 1.0
        return _shares(frequencies.sqrt()) if self.prior == "square_root" else self.fixed_prior, 1.0


def align_window(config: Config, data: DataInfo) -> int:
    """Long enough to see each class about 80 times."""
    return max(32, math.ceil(80 * data.classes / (config.train.batch_size * config.train.unlabelled_ratio)))


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def _shrunk(frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """James-Stein shrinkage of the logarithms: uniform while chance explains their spread, and near them beyond."""
    trust = (1 - CHANCE_DEVIATION**2 / frequencies.log().var()).clamp(0, MOST_TRUST)
    return _shares(frequencies**trust), 1 - trust


def _tempered(frequencies: Tensor) -> Tensor:
    """The square root, unless many classes are all about as frequent. What then parts them is error, and is opposed."""
    if (classes := len(frequencies)) == 2:
        return frequencies  # A regression can hide a small class between others, but not beside a single one.
    # James and Stein's factor, by which three classes or fewer never count as even.
    chance = EVEN_DEVIATION**2 * (classes - 3) / (classes - 1)
    return _shares(frequencies ** (1 - (chance / frequencies.log().var().clamp_min(1e-12)).clamp(0.5, 2)))


def _fixed_prior(prior: ClassPrior, data: DataInfo) -> Tensor:
    if prior == "labelled":
        return torch.from_numpy(np.bincount(data.labels, minlength=data.classes)).float()
    if isinstance(prior, list) and len(prior) != data.classes:
        raise UserError(
            f"method.class_prior lists {len(prior)} shares, but the data has {data.classes} classes. "
            "Give one for each, in class order."
        )
    return torch.tensor(prior) if isinstance(prior, list) else torch.ones(data.classes)
