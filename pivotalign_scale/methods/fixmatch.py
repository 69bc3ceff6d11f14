"""FixMatch (Sohn et al., 2020), with distribution alignment as an option."""

import math
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from pivotalign_scale.config import Config, Count, NonNegative, Resolved, Retunable, Share
from pivotalign_scale.data.loader import Batch
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.methods.alignment import Alignment, ClassPrior, align_window
from pivotalign_scale.methods.base import DataInfo, Method, Targets
from pivotalign_scale.methods.losses import pseudo_label_loss
from pivotalign_scale.models import Outputs, Tensors


class FixMatch(Method):
    class Settings(Method.Settings):
        threshold: Retunable[Share]
        """Confidence that a pseudo-label needs. `auto` follows the class count."""
        align: bool
        """Distribution alignment. `auto` is off for `fixmatch` and `freematch`, and on for the others."""
        align_window: Count
        """Steps over which alignment averages the predictions."""
        class_prior: ClassPrior
        """Class shares in the pool, or a list in class order. `auto` is `shrunk` when frozen, else `square_root`."""
        weak_gradient: bool = False
        """Send the weak view through the network with the others, as printed. That costs its backward pass."""
        teacher: bool = False
        """Make the pseudo-labels with the EMA weights."""
        lambda_u: Retunable[NonNegative] = 1.0
        """Weight of the pseudo-label loss."""
        ramp: Retunable[Share] = 0.0
        """Share of the steps over which `lambda_u` and `lambda_c` rise from zero."""
        use_known_labels: bool = False
        """A labelled image that comes up in the pool keeps its label, rather than get a pseudo-label."""

        @model_validator(mode="after")
        def _weak_view_can_have_a_gradient(self) -> Self:
            if self.teacher and self.weak_gradient:
                raise ValueError("a teacher's weak view has no gradient: set teacher or weak_gradient to false")
            if self.mixup and self.weak_gradient:
                raise ValueError("pseudo-labels need an unblended weak view: set mixup=0 or weak_gradient=false")
            return self

        def unused(self) -> dict[str, str]:
            return {} if self.align else dict.fromkeys(["align_window", "class_prior"], "method.align is false")

    settings: Settings
    views: ClassVar[tuple[str, ...]] = ("labelled", "weak", "strong")
    aligns_by_default: ClassVar[bool] = False
    known_labels: Tensor

    @classmethod
    def auto(cls, config: Config, data: DataInfo) -> dict[str, Any]:
        field = cls.Settings.model_fields["align"]
        given = getattr(config.method, "align", "auto" if field.is_required() else field.default)
        align = cls.aligns_by_default if given == "auto" else given
        # More classes share the probability. Alignment makes a low threshold safe, and a low one learns sooner.
        threshold = (0.75 if align else 0.95) - 0.125 * math.log10(data.classes / 10)
        return {
            "align": align,
            "threshold": round(max(0.5, min(0.95, threshold)), 3),
            "align_window": align_window(config, data),
            # A backbone that trains can learn its own bias, and then pass it off as the pool's.
            "class_prior": "shrunk" if config.model.freeze else "square_root",
        }

    def __init__(self, config: Resolved, data: DataInfo, ranks: Ranks) -> None:
        super().__init__(config, data, ranks)
        settings = self.settings
        self.uses_teacher, self.weak_gradient = settings.teacher, settings.weak_gradient
        self.alignment = Alignment(settings.class_prior, settings.align_window, settings.align, data, ranks)
        if settings.use_known_labels:
            self.register_buffer("known_labels", torch.full((data.images,), -1, dtype=torch.int32), persistent=False)
            self.known_labels[data.labelled_ids] = torch.from_numpy(data.labels).int()

    def targets(self, weak: Outputs, batch: Batch, bank: Tensors) -> Targets:
        aligned = self.alignment(weak.logits)
        return self.thresholded(aligned.probabilities, batch)._replace(state=aligned.state)

    def thresholded(self, probabilities: Tensor, batch: Batch) -> Targets:
        probabilities = self.with_known_labels(probabilities, batch)
        confidence, labels = probabilities.max(1)
        return Targets(labels, confidence >= self.settings.threshold, {"probabilities": probabilities})

    def with_known_labels(self, probabilities: Tensor, batch: Batch) -> Tensor:
        """Certainty, in the rows whose class is known."""
        if not self.settings.use_known_labels:
            return probabilities
        known = self.known_labels[batch.unlabelled_ids][:, None]
        return torch.where(known >= 0, known == torch.arange(self.classes, device=known.device), probabilities)

    def losses(self, outputs: dict[str, Outputs], batch: Batch, targets: Targets) -> Tensors:
        loss_u = pseudo_label_loss(
            outputs["strong"].logits, targets.labels, targets.mask, self.settings.label_smoothing
        )
        return super().losses(outputs, batch, targets) | {"loss_u": loss_u}

    def loss_weights(self) -> dict[str, Tensor | float]:
        return {"loss_u": self.ramp * self.settings.lambda_u}

    @property
    def ramp(self) -> Tensor | float:
        """Early pseudo-labels are mostly wrong."""
        return (self.progress / self.settings.ramp).clamp_max(1) if self.settings.ramp else 1.0

    def metrics(self, targets: Targets, batch: Batch) -> Tensors:
        return super().metrics(self.without_known_labels(targets, batch), batch)

    def without_known_labels(self, targets: Targets, batch: Batch) -> Targets:
        if not self.settings.use_known_labels:
            return targets
        return targets._replace(mask=targets.mask * (self.known_labels[batch.unlabelled_ids] < 0))
