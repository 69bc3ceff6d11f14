"""The fixed linear parts of the heads on frozen features: the labels' own classifier, and the metric of the pool."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

# Ridge regression's penalties on unit vectors: the labels' in all, and the pool's for each image of a class.
LABEL_RIDGE, POOL_RIDGE = 0.1, 0.002
# Both regress on 0 or 1. This is how much sharper than the labels' logits the pivots' are.
VOTE_SHARPNESS = 2.5
# A class. With many, the classifier's hidden layer knows more than the pivots can.
LABELS_THAT_HALVE_THE_VOTE = 100


def with_mass(embeddings: Tensor) -> Tensor:
    """A last entry of 1. It gives a regression its intercept, and in a sum of images it counts them."""
    return pad(embeddings, (0, 1), value=1.0)


class Anchor(nn.Module):
    """Ridge regression from unit embeddings to classes, twice: on the labels, and on the pool as the pivots sum it."""

    weight: Tensor
    metric: Tensor
    vote_share: Tensor

    def __init__(self, width: int, classes: int, vote_share: float) -> None:
        super().__init__()
        # More classes share a softmax, so they need larger logits for the same confidence.
        self.scale = 5 + math.log(classes)
        self.register_buffer("weight", torch.zeros(width + 1, classes))
        self.register_buffer("metric", torch.eye(width + 1))
        self.register_buffer("vote_share", torch.tensor([float(vote_share)]))

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.scale * with_mass(embeddings) @ self.weight

    def vote(self, embeddings: Tensor, pivot_sums: Tensor) -> Tensor:
        """Each pivot votes for its class by its mass and by its likeness to the image, in the pool's whitened space.

        Whitening leaves a direction no say for being wide. It has one where the pool divides along it.
        """
        return VOTE_SHARPNESS * self.scale * with_mass(embeddings) @ (self.metric @ pivot_sums.sum(1).T)

    def fit(self, labelled: Tensor, labels: Tensor, pool: Tensor) -> None:
        """Either may be a sample."""
        rows, classes = with_mass(labelled), self.weight.shape[1]
        sums = rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels, rows)
        self.weight.copy_(_inverse(rows, LABEL_RIDGE) @ (sums - sums.mean(0)).T)
        self.metric.copy_(len(pool) * _inverse(with_mass(pool), POOL_RIDGE * len(pool) / classes))

    def lessen_vote_for(self, labels_per_class: float) -> None:
        self.vote_share /= 1 + (labels_per_class / LABELS_THAT_HALVE_THE_VOTE) ** 2

    def left_out(self, labelled: Tensor, labels: Tensor, chosen: Tensor) -> Tensor:
        """The logits of the `chosen` labelled images, each as if `fit` had not been given its label."""
        rows, classes = with_mass(labelled[chosen]), self.weight.shape[1]
        leverage = (rows @ _inverse(with_mass(labelled), LABEL_RIDGE) * rows).sum(1, keepdim=True)
        wanted = one_hot(labels[chosen], classes) - 1 / classes
        return self.scale * (wanted - (wanted - rows @ self.weight) / (1 - leverage))

    def own_vote(self, embeddings: Tensor, pool_size: int) -> Tensor:
        """What an image adds to its own class's vote, by being in the pivots."""
        rows = with_mass(embeddings)
        return VOTE_SHARPNESS * self.scale * (rows @ self.metric * rows).sum(1) / pool_size


def _inverse(rows: Tensor, ridge: float) -> Tensor:
    products = (rows.T @ rows).double()
    return torch.linalg.inv(products + ridge * torch.eye(len(products), device=rows.device)).float()
