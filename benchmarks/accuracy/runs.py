"""One training run of the accuracy benchmark, and what is measured on it."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans

from benchmarks.accuracy.classical import label_spreading, probe
from benchmarks.accuracy.tasks import TASKS
from pivotalign_scale.commands.run import Run
from pivotalign_scale.config.recipes import load_config
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.training import train

BASELINES = {
    "supervised": ["method.name=supervised"],
    "fixmatch": ["method.name=fixmatch"],
    "fixmatch_aligned": ["method.name=fixmatch", "method.align=true"],
    "freematch": ["method.name=freematch"],
    "softmatch": ["method.name=softmatch"],
    "simmatch": ["method.name=simmatch", "model.projector=mlp"],
    "comatch": ["method.name=comatch", "model.projector=mlp"],
}
# For the frozen tasks only. The last two do not train: a classifier from scikit-learn gets the run's features.
FROZEN_BASELINES = {
    "pivotalign": ["method.name=pivotalign", "model.pivot_vote=0.5"],
    "label_spreading": ["train.steps=1"],
    "probe": ["views={size: 224, eval_crop: 1.0}", "model.layers=[]"],
}
FROZEN_ABLATIONS = {
    "last_layer_only": ["model.layers=[]"],
    "no_centre_pool": ["model.centre_pool=false"],
    "pivots_alone": ["model.pivot_vote=1"],
    "no_alignment": ["method.align=false"],
    "uniform_prior": ["method.class_prior=uniform"],
    "one_pivot": ["model.pivots_per_class=1"],
}
ABLATIONS = FROZEN_ABLATIONS | {
    "no_lu": ["method.lambda_u=0"],
    "no_lp": ["method.lambda_p=0"],
    "no_lc": ["method.lambda_c=0"],
    "no_cluster_labels": ["method.alpha=1"],
    "printed_assignment": ["method.assignment=printed"],
    "weak_gradient": ["method.weak_gradient=true"],
    "sliced_bank": ["method.cluster_slices=16"],
}
OTHERS = BASELINES | FROZEN_BASELINES
METHODS = {**OTHERS, "default": [], **ABLATIONS}
# Where a baseline did better on the held-out images than with the recipe's own value.
TUNED = {("frozen", "fixmatch"): ["method.threshold=0.65"]}


def run(task: str, data: list[str], method: str, seed: int, overrides: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        recipe = TASKS[task].recipe
        settings = [*data, *METHODS[method], *TUNED.get((recipe, method), []), f"seed={seed}", f"run_dir={run_dir}"]
        config = load_config(recipe, [*settings, "train.trackers=[]", *overrides])
        if method == "probe":
            return {"top1": probe(config)}
        summary = train(config)
        if method == "label_spreading":
            return {"top1": label_spreading(Run(run_dir, Ranks()))}
        rows = RunFolder(run_dir).metrics()
        result = {
            key: summary[key] for key in ("top1", "balanced_top1", "labels_only_top1", "label_check", "train_seconds")
        }
        result |= {key: rows[-1][key] for key in ("pivot_spread", "pivot_separation") if key in rows[-1]}
        result["curve"] = {row["step"]: row["top1"] for row in rows if "top1" in row}
        if task == "merged_classes":
            result["hidden_class"] = _hidden_class_recovery(Path(run_dir))
    return result


@torch.no_grad()
def _hidden_class_recovery(run_dir: Path) -> float:
    """How often the nearer of a class's two pivots tells its two halves apart. Without pivots, 2-means does it."""
    opened = Run(run_dir, Ranks())
    split = (dataset := opened.open(opened.config.data.root)).evaluation
    features = opened.over_split(dataset, split, np.arange(len(split)), "features").vectors
    outputs = opened.network.from_features(torch.from_numpy(features))
    hidden = np.array([Path(name).name.partition("_")[0] for name in split.names()])
    shares = []
    for label, pivots in enumerate(outputs.pivots):
        embeddings, truth = outputs.embedding[split.labels == label], hidden[split.labels == label]
        if len(pivots):
            halves = (embeddings @ pivots.T).argmax(1).numpy()
        else:
            halves = KMeans(2, n_init=10, random_state=0).fit_predict(embeddings.numpy())
        agreement = (halves == (truth == truth[0])).mean()
        shares.append(max(agreement, 1 - agreement))
    return 100 * float(np.mean(shares))
