"""Whether the labels bear the pivots out. If they do not, the model falls back towards the labels alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pivotalign_scale.models import Heads

MOST_CHECKED = 10_000
# In standard deviations above guessing.
NO_LEAD, CLEAR_LEAD = 1, 4


class LabelCheck(NamedTuple):
    """Of labelled images, each classified without its own label."""

    checked: int
    lead: float | None
    """How far the labels alone are above guessing. None if too few classes have a second label."""
    mended: int
    """Wrong by the labels alone, and right with the pivots."""
    spoilt: int

    @property
    def trust(self) -> float:
        """Pivots that start from little more than a guess run to the pool's widest gap, whatever it divides."""
        start = 1.0 if self.lead is None else min(1.0, max(0.0, (self.lead - NO_LEAD) / (CLEAR_LEAD - NO_LEAD)))
        # The sign test's chance of a tally this bad from pivots that do no harm.
        changed = self.mended + self.spoilt
        return start * min(1.0, 2 * sum(math.comb(changed, count) for count in range(self.mended + 1)) / 2**changed)


@torch.no_grad()
def check_on_labels(heads: Heads, labelled: Tensor, labels: Tensor, pool_size: int) -> LabelCheck:
    """`labelled` are the embeddings that the anchor was fitted on, on the host.

    An image's label has still shaped the other images' pseudo-labels, so the tally leans towards the pivots.
    """
    assert heads.anchor is not None and heads.pivots is not None
    counts = labels.bincount(minlength=len(heads.pivots))
    # Without its only label, a class could not be named.
    chosen = (counts[labels] > 1).nonzero()[:, 0]
    chosen = chosen[:: max(1, math.ceil(len(chosen) / MOST_CHECKED))]
    chance, anchor = float((counts / len(labels)).square().sum()), heads.anchor
    labelled, labels, chosen = (rows.to(heads.pivots.device) for rows in (labelled, labels, chosen))
    alone, rows, truth = anchor.left_out(labelled, labels, chosen), labelled[chosen], labels[chosen]
    vote = anchor.vote(rows, heads.pivots) - anchor.own_vote(rows, pool_size)[:, None] * one_hot(truth, alone.shape[1])
    before, after = (logits.argmax(1) == truth for logits in (alone, alone.lerp(vote, anchor.vote_share)))
    count = len(truth)
    deviation = math.sqrt(count * chance * (1 - chance))
    lead = round((int(before.sum()) - count * chance) / deviation, 2) if deviation and count >= len(counts) else None
    return LabelCheck(count, lead, int((after & ~before).sum()), int((before & ~after).sum()))
