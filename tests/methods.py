"""A method with no network round it, and random outputs for it to work on."""

import numpy as np
import torch
from torch.nn.functional import normalize

from benchmarks.method import method_alone
from pivotalign_scale.config import Config
from pivotalign_scale.data.loader import Batch
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.methods.base import DataInfo
from pivotalign_scale.models import Outputs
from pivotalign_scale.models.anchor import with_mass

YES = torch.tensor(True)


def unit(*shape, dtype=torch.float64):
    return normalize(torch.randn(*shape, dtype=dtype), dim=-1)


def make_method(classes, batch=4, ratio=3, embedding=8, freeze=True, known=None, ids=None, **method):
    """`known` are the labels of the images `ids`. By default those are the pool's first, and one of each class."""
    config = Config(
        method={"name": "pivotalign", "class_prior": "uniform", **method},
        views={"size": 8},
        model={"embedding": embedding, "freeze": freeze},
        train={"batch_size": batch, "unlabelled_ratio": ratio, "steps": 1000, "precision": "fp32"},
    )
    labels = np.arange(classes) if known is None else known.numpy()
    ids = np.arange(len(labels)) if ids is None else ids.numpy()
    return method_alone(config, DataInfo(classes, 4096, 4096, ids, labels), Ranks())


def random_outputs(classes, batch=4, ratio=3, sharpness=10.0, dtype=torch.float32):
    pivots = unit(classes, 3, 8, dtype=dtype).requires_grad_()

    def view(count):
        logits = sharpness * torch.randn(count, classes, dtype=dtype)
        embeddings, extra = unit(count, 8, dtype=dtype).requires_grad_(), {"with_pivots": logits.detach()}
        return Outputs(logits.requires_grad_(), embeddings, pivots, extra, with_mass(pivots))

    outputs = {"labelled": view(batch), "strong": view(batch * ratio), "second_strong": view(batch * ratio)}
    return outputs, view(batch * ratio).detach(), torch.randint(classes, (batch,))


def batch_of(labels, weak, ids=None):
    return Batch({}, labels, labels if ids is None else ids, torch.arange(len(weak.logits)))


def targets_of(method, weak):
    return method.targets(weak, batch_of(None, weak), method.start_gather()())


def take_step(method, step, outputs, weak, labels, accepted=YES, ids=None):
    targets, batch = targets_of(method, weak), batch_of(labels, weak, ids)
    losses = method.losses(outputs, batch, targets)
    if accepted is not None:
        method.commit(step, targets, outputs["labelled"].detach(), batch, accepted)
    return targets, losses
