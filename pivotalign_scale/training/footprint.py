"""The least memory that a job needs, worked out before any is taken.

Linux grants more than it has, and kills the job without a word once that is used. So what cannot fit is refused here.
The figures err on the low side, so that no job that would fit is refused. A GPU refuses for itself, so its memory is
not counted.
"""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from pivotalign_scale.config import Resolved
from pivotalign_scale.config.recipes import flatten
from pivotalign_scale.data.crops import batch_size_for
from pivotalign_scale.data.sampler import WINDOW
from pivotalign_scale.distributed import DTYPES, Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.frozen import cached_views
from pivotalign_scale.frozen.store import IMAGES_PER_PART
from pivotalign_scale.models.backbone import outline
from pivotalign_scale.models.spec import NetworkSpec

TOO_LARGE = (
    "Set train.micro_batch to take a step in parts, or lower train.batch_size, train.unlabelled_ratio, views.size, "
    "method.bank_size, model.embedding, model.pivots_per_class, data.workers or data.memory_gb; in a frozen run, also "
    "model.frozen_views or model.frozen_width."
)
BATCH = ("train.batch_size", "train.unlabelled_ratio")
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
FLOAT, INDEX = 4, 8
# Weights, gradients, momentum and the moving average.
COPIES_OF_WEIGHTS = 4


class Backbone(NamedTuple):
    features: int
    weights: int
    kept: int
    """Numbers that one view leaves for the backward pass."""
    largest: int
    """The largest tensor among them."""


# Above any real backbone, with `kept` and `largest` for one pixel. A job that fits even so need not be traced.
AT_MOST = Backbone(features=8192, weights=0, kept=8192, largest=512)


class Need(NamedTuple):
    size: int
    purpose: str
    settings: tuple[str, ...]


def check_memory(config: Resolved, spec: NetworkSpec, views: tuple[str, ...], ranks: Ranks) -> None:
    free, pixels = free_bytes(ranks.on_node), spec.preprocessing.size**2
    generous = AT_MOST._replace(kept=AT_MOST.kept * pixels, largest=AT_MOST.largest * pixels)
    if sum(need.size for need in needs(config, spec, generous, views, ranks)) <= free:
        return
    parts = needs(config, spec, trace(spec), views, ranks)
    if (total := sum(need.size for need in parts)) > free:
        worst, values = max(parts), flatten(config.model_dump())
        *others, last = (f"{key}={values[key]}" for key in worst.settings)
        settings = f"{', '.join(others)} or {last}" if others else last
        in_parts = ", or set train.micro_batch to take a step in parts" if worst.purpose == "activations" else ""
        raise UserError(
            f"These settings need at least {total / 1e9:,.1f} GB of memory a rank, most of all for {worst.purpose}, "
            f"and {max(free, 0) / 1e9:,.1f} GB is free. Lower {settings}{in_parts}."
        )


def needs(config: Resolved, spec: NetworkSpec, backbone: Backbone, views: tuple[str, ...], ranks: Ranks) -> list[Need]:
    """Of the host's memory, for one rank."""
    train, frozen, classes = config.train, config.model.freeze, len(spec.classes)
    on_cpu = ranks.device.type == "cpu"
    lanes = train.batch_size // ranks.size
    pivots, width = classes * spec.pivots_per_class, spec.frozen_width
    pivot_length = min(spec.axes, backbone.features) if spec.sums_pivots else spec.embedding
    copies = FLOAT * (COPIES_OF_WEIGHTS if on_cpu and train.backend == "ddp" else 1)
    at_once = batch_size_for(spec.preprocessing.size, ranks.device) if frozen and on_cpu else 1
    order = 2 * train.batch_size * (1 + train.unlabelled_ratio) + (0 if frozen else lanes * WINDOW)
    always = [
        Need(INDEX * order, "the order of the images", BATCH),
        Need(FLOAT * 2 * at_once * backbone.largest, "the backbone's pass over an image", ("views.size",)),
        Need((FLOAT if frozen else copies) * backbone.weights, "the backbone", ("model.backbone",)),
        Need(copies * backbone.features * spec.embedding, "the projector", ("model.embedding",)),
        Need(copies * pivots * pivot_length, "the pivots", ("model.pivots_per_class", "model.embedding")),
        Need(copies * width * (backbone.features + classes), "the hidden layer", ("model.frozen_width",)),
    ]
    if frozen and cached_views(config, views):
        part = torch.bfloat16.itemsize * IMAGES_PER_PART * 2 * config.model.frozen_views * backbone.features
        always.append(Need(part, "the frozen features", ("model.frozen_views",)))
    return always + (_step_needs(config, spec, backbone, len(views) - 1, lanes) if on_cpu else [])


def _step_needs(
    config: Resolved, spec: NetworkSpec, backbone: Backbone, unlabelled_views: int, lanes: int
) -> list[Need]:
    train, method, frozen, classes = config.train, config.method.model_dump(), config.model.freeze, len(spec.classes)
    ratio = train.unlabelled_ratio
    part, number = min(lanes, train.micro_batch or lanes), DTYPES[train.precision].itemsize
    views = lanes * (1 + ratio * unlabelled_views)
    learning = part * (1 + ratio * max(0, unlabelled_views - (not method.get("weak_gradient"))))
    view = backbone.features if frozen else spec.preprocessing.channels * spec.preprocessing.size**2
    kept = backbone.features if frozen else backbone.largest if train.activation_checkpointing else backbone.kept
    shape = BATCH if frozen else (*BATCH, "views.size")
    parts = [
        Need(number * views * view, "a step's views", shape),
        Need(number * learning * kept, "activations", shape),
        Need(number * 3 * learning * spec.frozen_width, "the hidden layer's outputs", ("model.frozen_width", *BATCH)),
        Need(FLOAT * 4 * learning * spec.embedding, "the embeddings", ("model.embedding", *BATCH)),
    ]
    if spec.sums_pivots:
        shares = lanes * ratio * classes * spec.pivots_per_class
        parts.append(Need(FLOAT * 3 * shares, "the similarities to the pivots", ("model.pivots_per_class", *BATCH)))
    if asked := method.get("bank_size"):
        # A bank holds whole steps, so a large batch enlarges it.
        least = train.batch_size * (1 + ratio)
        rows, bank = max(least, asked), BATCH if least >= asked else ("method.bank_size",)
        per_pivot = spec.pivots_per_class * (rows + learning * classes)
        parts += [
            Need(FLOAT * 3 * rows * spec.embedding, "the memory bank", (*bank, "model.embedding")),
            Need(
                FLOAT * 3 * part * ratio * rows, "the batch's similarities to the bank", (*{*bank} - {*BATCH}, *BATCH)
            ),
            Need(FLOAT * 4 * per_pivot, "the similarities to the pivots", ("model.pivots_per_class", *bank)),
        ]
    return parts


def trace(spec: NetworkSpec) -> Backbone:
    """From a pass over tensors that have shapes but no memory."""
    size, kept = spec.preprocessing.size, {}
    features = weights = 0

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes() // tensor.itemsize
        return tensor

    # Not every backbone can run so, and one that cannot run at all says why when it is really built.
    with suppress(Exception):
        model = outline(spec).eval()
        weights = sum(parameter.numel() for parameter in model.parameters())
        with FakeTensorMode():
            state = {
                name: torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
                for name, tensor in (*model.named_parameters(), *model.named_buffers())
            }
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                features = torch.func.functional_call(model, state, torch.empty(1, 3, size, size)).shape[1]
        for tensor in state.values():
            kept.pop(tensor.untyped_storage()._cdata, None)
    sizes = list(kept.values()) if features else [3 * size**2]
    return Backbone(features, weights, sum(sizes), max(sizes))


def free_bytes(ranks_on_node: int) -> int:
    """One rank's share of the node's or the container's memory, within `ulimit -v`."""
    shared = min([psutil.virtual_memory().available + psutil.swap_memory().free, *_cgroup_limits()])
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    own = [] if cap == resource.RLIM_INFINITY else [cap - psutil.Process().memory_info().vms]
    return min([shared // ranks_on_node, *own])


def _cgroup_limits() -> Iterator[int]:
    """SLURM and containers limit memory so, and psutil does not see it. A limit may be on any group above ours."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in Path(group), *Path(group).parents:
            with suppress(OSError, ValueError):  # No limit is no file, or the word `max`.
                yield int((CGROUPS / controller / folder.relative_to("/") / name).read_text())
