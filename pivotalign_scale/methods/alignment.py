"""Distribution alignment: scale the predictions so that, over time, the classes get their shares."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pivotalign_scale.config import MethodConfig
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.methods.base import update_if

# How far the logarithms of a model's class frequencies stray on a balanced pool.
CHANCE_DEVIATION = 0.3
# Trusting the frequencies fully would let a weak class die out.
MOST_TRUST = 0.9


class Aligned(NamedTuple):
    probabilities: Tensor
    prior: Tensor
    firmness: Tensor | float
    """How far the prior may be enforced: under 1 where it follows the model's own frequencies closely."""
    history: Tensor
    """The state to commit."""


class Alignment(nn.Module):
    history: Tensor
    fixed_prior: Tensor

    def __init__(self, config: MethodConfig, label_counts: np.ndarray, ranks: Ranks, *, frozen: bool) -> None:
        super().__init__()
        self.config, self.ranks, self.frozen = config, ranks, frozen
        # The decay that gives the same mean age as a plain window.
        self.decay = 1 - 2 / (int(config.align_window) + 1)
        self.register_buffer("history", torch.zeros(len(label_counts)))
        self.register_buffer("fixed_prior", _shares(_fixed_prior(config, label_counts)))

    def forward(self, logits: Tensor) -> Aligned:
        probabilities = logits.softmax(1)
        history = self.decay * self.history + self.ranks.sum(probabilities.sum(0))
        running_mean = _shares(history).clamp_min(1e-8)
        prior, firmness = self._prior(running_mean)
        if self.config.align:
            probabilities = _shares(probabilities * (prior / running_mean))
        return Aligned(probabilities, prior, firmness, history)

    def commit(self, aligned: Aligned, accepted: Tensor) -> None:
        update_if(accepted, self.history, aligned.history)

    def _prior(self, frequencies: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.config.class_prior != "auto":
            return self.fixed_prior, 1.0
        # A backbone that trains can learn its own bias, and then pass it off as the pool's.
        return _estimate(frequencies) if self.frozen else (_shares(frequencies.sqrt()), 1.0)


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def _estimate(frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """James-Stein shrinkage of the logarithms: uniform while chance explains their spread, and near them beyond."""
    trust = (1 - CHANCE_DEVIATION**2 / frequencies.log().var()).clamp(0, MOST_TRUST)
    return _shares(frequencies**trust), 1 - trust


def _fixed_prior(config: MethodConfig, label_counts: np.ndarray) -> Tensor:
    if isinstance(config.class_prior, list):
        if len(config.class_prior) != len(label_counts):
            raise UserError(
                f"method.class_prior lists {len(config.class_prior)} shares, but the data has {len(label_counts)} "
                "classes. Give one for each, in class order."
            )
        return torch.tensor(config.class_prior)
    return torch.tensor(label_counts).float() if config.class_prior == "labelled" else torch.ones(len(label_counts))
