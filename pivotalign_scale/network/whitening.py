"""A linear map of frozen features that keeps what an image shares with its nearest neighbours, found without labels.

Whitening makes every direction equally loud. Each is then weighted by its correlation between neighbours, which is high
for what classes are made of, and low for the effects of the views and for what is peculiar to one image.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

MOST_NEIGHBOURS = 10
# With fewer, the map would be mostly chance, and worse than none.
LEAST_IMAGES_PER_CLASS = 20
# Added to every variance, as a share of their mean.
LEAST_RIDGE = 0.03
# No direction is lost, as the labels may turn on one that neighbours do not share.
LEAST_WEIGHT = 0.15
ROWS_PER_CHUNK = 1024


def neighbour_whitening(features: Tensor, classes: int) -> Tensor:
    """[F, F], to multiply features by from the right. `features` is [images, views, F], the weak views first."""
    images, views, width = features.shape
    if images < LEAST_IMAGES_PER_CLASS * classes:
        return torch.eye(width)
    features = features.float() - features.float().mean(0)
    # In a small pool, the tenth neighbour would be of another class.
    count = min(MOST_NEIGHBOURS, images // (4 * classes))
    neighbours = _nearest(features[:, : views // 2].mean(1), count)

    directions = normalize(features, dim=2)
    variances, axes = torch.linalg.eigh(directions.flatten(0, 1).T.cov(correction=0).double())
    # With few images for their width, the small variances are mostly chance.
    ridge = (LEAST_RIDGE + width / images) * variances.mean().clamp_min(1e-12)
    # Both factors are symmetric, so the arbitrary signs of eigenvectors cannot change a resumed run.
    whiten = (axes / (variances + ridge).sqrt()) @ axes.T
    means = directions.mean(1)
    shared = whiten @ (means.T @ embedding_bag(neighbours, means, mode="mean")).double() @ whiten
    correlations, axes = torch.linalg.eigh((shared + shared.T) / (2 * images))
    return (whiten @ (axes * correlations.clamp_min(LEAST_WEIGHT)) @ axes.T).float()


def _nearest(features: Tensor, count: int) -> Tensor:
    """[images, count], by cosine. The very nearest is the image itself, and is left out."""
    units = normalize(features)
    return torch.cat([(rows @ units.T).topk(count + 1).indices[:, 1:] for rows in units.split(ROWS_PER_CHUNK)])
