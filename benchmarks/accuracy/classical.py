"""What people do without this project: scikit-learn's classifiers on a backbone's features."""

from functools import cache

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading

from pivotalign_scale.commands.run import Run
from pivotalign_scale.config import Config
from pivotalign_scale.data.shards import Split
from pivotalign_scale.data.workers import Workers
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.evaluation import Predictor, join
from pivotalign_scale.frozen.extraction import content_keys
from pivotalign_scale.models import Network, to_device
from pivotalign_scale.training.setup import Setup

NEIGHBOURS, SPREAD = 10, 0.8


@cache
def _known(_network: str) -> dict[int, np.ndarray]:
    return {}


def probe(config: Config) -> float:
    """Logistic regression on the backbone's own output. It needs only the labelled and the scored images."""
    setup = Setup(config, ranks := Ranks.join())
    network = to_device(Network.build(setup.spec, pretrained=True).eval(), ranks.device)
    predictor = Predictor(network, ranks, Workers.of(setup.config, ranks))
    known = _known(setup.spec.model_dump_json(include={"backbone", "preprocessing"}))

    def features(split: Split, ids: np.ndarray) -> np.ndarray:
        keys = content_keys(split).tolist()
        if len(new := ids[[keys[image] not in known for image in ids]]):
            found = join(predictor.over_split(split, new, "features"))
            known.update(zip((keys[image] for image in found.keys), found.vectors, strict=True))
        return np.stack([known[keys[image]] for image in ids])

    model = LogisticRegression(max_iter=1000).fit(features(setup.dataset.pool, setup.choice.ids), setup.choice.labels)
    return 100 * model.score(features(setup.evaluation.split, setup.evaluation.ids), setup.evaluation.labels)


@torch.no_grad()
def label_spreading(run: Run) -> float:
    """Over the pool's nearest neighbours, in the features that the run's own heads get."""
    dataset, given = run.open(run.config.data.root), run.folder.labels()
    pool, scored = (
        run.over_split(dataset, split, np.arange(len(split)), "embedding").vectors
        for split in (dataset.pool, dataset.evaluation)
    )
    labels = np.full(len(pool), -1)
    labels[given["ids"]] = given["labels"]
    model = LabelSpreading(kernel="knn", n_neighbors=NEIGHBOURS, alpha=SPREAD, max_iter=1000).fit(pool, labels)
    return 100 * model.score(scored, dataset.evaluation.labels)
