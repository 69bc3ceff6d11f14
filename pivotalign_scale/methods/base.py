"""What the training step asks of a method. The base class trains on the labels alone."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pivotalign_scale.config import Config, Decay, NonNegative, Resolved, Retunable, Section
from pivotalign_scale.data.loader import Batch
from pivotalign_scale.distributed import Piece, Ranks
from pivotalign_scale.models import Outputs, Tensors

# ruff: noqa: RUF012


class DataInfo(NamedTuple):
    classes: int
    images: int
    """In the pool. Every id is below it."""
    unlabelled: int
    """Those that come up as unlabelled images: all but the held-out ones."""
    labelled_ids: np.ndarray
    """Sorted."""
    labels: np.ndarray


class Targets(NamedTuple):
    """What a step makes of its weak views. No gradient flows through any of it."""

    labels: Tensor
    mask: Tensor
    """Each pseudo-label's weight, or whether it is confident."""
    per_image: Tensors = {}
    """Like those two, these are cut to the micro-batch before `losses` gets them."""
    shared: Tensors = {}
    state: Tensors = {}
    """New values for the method's buffers, by name. They are taken if the step is accepted."""

    def take(self, rows: Tensor) -> Targets:
        per_image = {name: values[rows] for name, values in self.per_image.items()}
        return Targets(self.labels[rows], self.mask[rows], per_image, self.shared, self.state)


class Method(nn.Module):
    """A step calls `targets`, `losses` (once a micro-batch), `metrics` and `commit`. See docs/extending.md."""

    class Settings(Section):
        label_smoothing: Retunable[Decay] = 0.0
        """Share of each label and pseudo-label that is spread over all classes."""
        mixup: Retunable[NonNegative] = 0.0
        """Blend the labelled and strong views in pairs, in shares drawn from Beta(mixup, mixup). 0 is off."""

        def unused(self) -> dict[str, str]:
            """The keys that the others leave without effect, each with the reason."""
            return {}

    views: ClassVar[tuple[str, ...]] = ("labelled",)
    uses_projector: ClassVar[bool] = False
    uses_pivots: ClassVar[bool] = False
    sums_pivots: ClassVar[bool] = False
    """The pivots are sums of frozen features, and vote through the anchor's metric."""
    uses_teacher = weak_gradient = False
    progress: Tensor
    """The share of the steps that is done. The step keeps it up to date."""

    @classmethod
    def auto(cls, config: Config, data: DataInfo) -> dict[str, Any]:
        """Values for the settings that have no default, and for any that are given as `auto`."""
        return {}

    def __init__(self, config: Resolved, data: DataInfo, ranks: Ranks) -> None:
        super().__init__()
        self.config, self.data, self.ranks, self.classes = config, data, ranks, data.classes
        self.settings = self.Settings(**config.method.model_dump(exclude={"name"}))
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    @property
    def gradient_views(self) -> tuple[str, ...]:
        return tuple(view for view in self.views if view != "weak" or self.weak_gradient)

    def heads(self, features: int) -> dict[str, nn.Module]:
        """Further layers that train with the network and read what its classifier reads. See `Outputs.extra`."""
        return {}

    def start_gather(self) -> Callable[[], Tensors]:
        """Start fetching the other ranks' bank rows. Call the result to wait for them."""
        return dict

    def targets(self, weak: Outputs, batch: Batch, bank: Tensors) -> Targets:
        """For this rank's whole share of the step. By default, the likeliest classes."""
        return Targets(weak.logits.argmax(1), torch.ones_like(batch.unlabelled_ids, dtype=torch.bool))

    def losses(self, outputs: dict[str, Outputs], batch: Batch, targets: Targets) -> Tensors:
        """For one micro-batch, by view. Each is a mean over its images, so ranks and micro-batches average exactly."""
        smoothing = self.settings.label_smoothing
        return {"loss_x": cross_entropy(outputs["labelled"].logits, batch.labels, label_smoothing=smoothing)}

    def loss_weights(self) -> dict[str, Tensor | float]:
        """A loss that is not named weighs 1."""
        return {}

    def metrics(self, targets: Targets, batch: Batch) -> Tensors:
        """Averaged over the ranks and the steps of a log line. A vector of masses is logged as how even it is."""
        if "weak" not in self.views:
            return {}
        mask = targets.mask.float()
        return {"mask_rate": mask.mean(), "class_use": mask.new_zeros(self.classes).index_add_(0, targets.labels, mask)}

    def metrics_when_logging(self, targets: Targets) -> dict[str, float]:
        """From the last step before a log line. Only this may read from the device."""
        return {}

    def commit(self, step: Tensor, targets: Targets, labelled: Outputs, batch: Batch, accepted: Tensor) -> None:
        """The only place where state changes, and only if `accepted`, a flag on the device, is true."""
        for name, value in targets.state.items():
            update_if(accepted, self.get_buffer(name), value)

    def state(self) -> dict[str, Piece]:
        """Buffers are the same on every rank, but for those of a module that says that it is `sharded`."""
        state = {}
        for name, held in self.state_dict().items():
            sharded = getattr(self.get_submodule(name.rpartition(".")[0]), "sharded", False)
            state[name] = Piece(held, self.ranks.rank * held.numel()) if sharded else Piece(held, 0, True)
        return state


def update_if(accepted: Tensor, state: Tensor, new: Tensor) -> None:
    """An `if` that the host does not have to wait for."""
    state.copy_(torch.where(accepted, new, state))
