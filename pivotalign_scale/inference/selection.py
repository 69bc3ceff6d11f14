"""Which images are worth a label: those that stand for many doubtful neighbours, far from the labels there are.

Each image is covered by its most similar labelled image, and counts by the network's doubt about it. The next choice
is the one that adds the most cover. Only images of one pivot cover each other, which spreads the choices over the
pivots and keeps every matrix small.
"""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np
from sklearn.preprocessing import normalize

from pivotalign_scale.inference.passes import Answers

MOST_IN_A_GROUP = 2048
# The similarity of two images falls to 1 / e at this share of the mean cosine distance within a pivot.
REACH = 0.5
# Even a confident image counts this much: with few labels, a network can be sure of a whole wrong cluster.
LEAST_DOUBT = 0.1


def choose(answers: Answers, labelled: np.ndarray, count: int) -> list[int]:
    """`count` rows of `answers`, best first. Its vectors are features, and `labelled` marks rows not to choose."""
    features = normalize(answers.vectors - answers.vectors.mean(0), copy=False)
    doubt = LEAST_DOUBT + 1 - (answers.probabilities[:, 0] - answers.probabilities[:, 1])
    _, pivots = np.unique(np.column_stack([answers.predicted, answers.pivot]), axis=0, return_inverse=True)
    members = np.split(pivots.argsort(kind="stable"), np.bincount(pivots).cumsum()[:-1])
    # The mean dot product in a set of vectors is the squared length of their mean.
    spread = sum(len(rows) * (1 - np.square(features[rows].mean(0)).sum()) for rows in members) / len(features)
    width = REACH * max(float(spread), 1e-3)

    queues = []
    for rows in members:
        free = np.random.default_rng(0).permutation(rows[~labelled[rows]])
        if len(free):
            group = free[: max(MOST_IN_A_GROUP, min(count, 4 * MOST_IN_A_GROUP))]
            weights = doubt[group] * (len(free) / len(group))
            queues.append(_by_gain(group, features, rows[labelled[rows]], weights, width))
            queues.append((-1.0, row) for row in free[len(group) :].tolist())  # Only if all the rest are taken.
    return [row for _, row in islice(heapq.merge(*queues, key=lambda choice: -choice[0]), count)]


def _by_gain(
    group: np.ndarray, features: np.ndarray, labelled: np.ndarray, weights: np.ndarray, width: float
) -> Iterator[tuple[float, int]]:
    """The group's rows in greedy order, each with the cover that it adds."""
    own = features[group]

    def similarity(others: np.ndarray) -> np.ndarray:
        return np.exp((own @ others.T - 1) / width)

    kernel, cover = similarity(own), similarity(features[labelled]).max(1, initial=0)
    # A gain only ever shrinks, so just the best of the stale ones needs working out again.
    stale = list(zip((-np.maximum(kernel - cover, 0) @ weights).tolist(), range(len(group)), strict=True))
    heapq.heapify(stale)
    while stale:
        _, place = heapq.heappop(stale)
        gain = float(np.maximum(kernel[place] - cover, 0) @ weights)
        if stale and gain < -stale[0][0]:
            heapq.heappush(stale, (-gain, place))
        else:
            cover = np.maximum(cover, kernel[place])
            yield gain, int(group[place])
