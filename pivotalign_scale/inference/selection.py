"""Which images are worth a label: those that stand for many doubtful neighbours, far from the labels there are.

Each image is covered by its most similar labelled image, and counts by the network's doubt about it. The next choice
is the one that adds the most cover. Only images of one predicted class cover each other, which keeps every matrix
small, and those of different pivots do so less, which spreads the choices over the pivots.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from sklearn.preprocessing import normalize

from pivotalign_scale.inference.passes import Answers

MOST_IN_A_CLASS = 2048
# The similarity of two images falls to 1 / e at this share of the mean cosine distance within a class.
REACH = 0.5
ACROSS_PIVOTS = 0.8
# Even a confident image counts this much: with few labels, a network can be sure of a whole wrong cluster.
LEAST_DOUBT = 0.5

Similarity = Callable[[np.ndarray, np.ndarray], np.ndarray]


def choose(answers: Answers, labelled: np.ndarray, count: int) -> list[int]:
    """`count` rows of `answers`, best first. Its vectors are features, and `labelled` marks rows not to choose."""
    features, pivots = normalize(answers.vectors - answers.vectors.mean(0), copy=False), answers.pivot
    doubt = LEAST_DOUBT + 1 - (answers.probabilities[:, 0] - answers.probabilities[:, 1])
    classes = [np.flatnonzero(answers.predicted == label) for label in np.unique(answers.predicted)]
    # The mean dot product in a set of vectors is the squared length of their mean.
    spread = sum(len(rows) * (1 - np.square(features[rows].mean(0)).sum()) for rows in classes) / len(features)
    width = REACH * max(float(spread), 1e-3)

    def similarity(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        near = np.exp((features[rows] @ features[others].T - 1) / width)
        return np.where(pivots[rows, None] == pivots[others], near, ACROSS_PIVOTS * near)

    queues = []
    for rows in classes:
        free = np.random.default_rng(0).permutation(rows[~labelled[rows]])
        sample, rest = np.split(free, [MOST_IN_A_CLASS])
        if len(sample):
            weights = doubt[sample] * (len(free) / len(sample))
            queues.append(_by_gain(sample, rows[labelled[rows]], weights, similarity))
        # Below every gain: once all the samples are taken, the classes give the rest in proportion.
        queues.append(zip(np.linspace(-1, -2, len(rest)).tolist(), rest.tolist(), strict=True))
    return [row for _, row in islice(heapq.merge(*queues, key=lambda choice: -choice[0]), count)]


def _by_gain(
    rows: np.ndarray, labelled: np.ndarray, weights: np.ndarray, similarity: Similarity
) -> Iterator[tuple[float, int]]:
    """The rows in greedy order, each with the cover that it adds."""
    kernel, cover = similarity(rows, rows), similarity(rows, labelled).max(1, initial=0)
    # A gain only ever shrinks, so just the best of the stale ones needs working out again.
    stale = list(zip((-np.maximum(kernel - cover, 0) @ weights).tolist(), range(len(rows)), strict=True))
    heapq.heapify(stale)
    while stale:
        _, place = heapq.heappop(stale)
        gain = float(np.maximum(kernel[place] - cover, 0) @ weights)
        if stale and gain < -stale[0][0]:
            heapq.heappush(stale, (-gain, place))
        else:
            cover = np.maximum(cover, kernel[place])
            yield gain, int(rows[place])
