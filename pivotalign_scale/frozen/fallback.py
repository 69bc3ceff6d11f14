"""Whether the labels bear the pivots out. If they do not, the model falls back towards the labels alone."""

from typing import NamedTuple

import torch
from scipy.special import bdtr
from torch import Tensor
from torch.nn.functional import one_hot

from pivotalign_scale.models import Heads

MOST_CHECKED = 10_000


class LabelCheck(NamedTuple):
    """Of labelled images, each classified without its own label."""

    checked: int
    mended: int
    """Wrong by the labels alone, and right with the pivots."""
    spoilt: int

    @property
    def trust(self) -> float:
        """The sign test's chance of a tally this bad from pivots that do no harm."""
        return min(1.0, 2 * float(bdtr(self.mended, self.mended + self.spoilt, 0.5)))


@torch.no_grad()
def check_on_labels(heads: Heads, labelled: Tensor, labels: Tensor, pool_size: int) -> LabelCheck:
    """`labelled` are all labelled images' embeddings.

    An image's label has still shaped the other images' pseudo-labels, so the check leans towards the pivots.
    """
    assert heads.anchor is not None and heads.pivots is not None
    anchor, labelled, labels = heads.anchor, labelled.to(heads.pivots.device), labels.to(heads.pivots.device)
    chosen = torch.linspace(0, len(labels) - 1, min(len(labels), MOST_CHECKED), device=labels.device).round().long()
    alone, rows, truth = anchor.left_out(labelled, labels, chosen), labelled[chosen], labels[chosen]
    vote = anchor.vote(rows, heads.pivots) - anchor.own_vote(rows, pool_size)[:, None] * one_hot(truth, alone.shape[1])
    before, after = (logits.argmax(1) == truth for logits in (alone, alone.lerp(vote, anchor.vote_share)))
    return LabelCheck(len(truth), int((after & ~before).sum()), int((before & ~after).sum()))
