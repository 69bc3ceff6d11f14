"""PivotAlign on frozen features: the labels alone train the classifier, and the pool reaches only the pivots."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from pivotalign_scale.config import Config, Count, NonNegative, Resolved, Retunable
from pivotalign_scale.data.loader import Batch
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.methods.alignment import Alignment, ClassPrior, align_window
from pivotalign_scale.methods.base import DataInfo, Method, Targets
from pivotalign_scale.models import Outputs, Tensors
from pivotalign_scale.models.anchor import with_mass

IMAGES_PER_CLASS_IN_A_STEP = 30


class Anchored(Method):
    """A pivot is the sum of the images that it stands for, so it learns their share of the pool by itself."""

    class Settings(Method.Settings):
        align: bool = True
        """Distribution alignment."""
        align_window: Count
        """Steps over which alignment averages the predictions."""
        class_prior: ClassPrior
        """Class shares in the pool, or a list in class order. `auto` is `tempered`."""
        epsilon: Annotated[float, Field(ge=0.001)] = 0.05
        """Entropy of the pivot assignment; smaller is harder."""
        lambda_p: Retunable[NonNegative]
        """Weight of the pivot loss, and so how fast the pivots follow. `auto` is lower with more classes."""

        def unused(self) -> dict[str, str]:
            return {} if self.align else dict.fromkeys(["align_window", "class_prior"], "method.align is false")

    settings: Settings
    views: ClassVar[tuple[str, ...]] = ("labelled", "weak")
    uses_pivots = sums_pivots = True

    @classmethod
    def auto(cls, config: Config, data: DataInfo) -> dict[str, Any]:
        batch = config.train.batch_size * config.train.unlabelled_ratio
        return {
            "align": True,
            "align_window": align_window(config, data),
            "class_prior": "tempered",
            # A pivot must average over enough steps, or it would reinforce a batch's chance.
            "lambda_p": float(f"{min(1, batch / IMAGES_PER_CLASS_IN_A_STEP / data.classes):.2g}"),
        }

    def __init__(self, config: Resolved, data: DataInfo, ranks: Ranks) -> None:
        super().__init__(config, data, ranks)
        settings = self.settings
        self.alignment = Alignment(settings.class_prior, settings.align_window, settings.align, data, ranks)

    def targets(self, weak: Outputs, batch: Batch, bank: Tensors) -> Targets:
        aligned = self.alignment(weak.extra["with_pivots"])
        affinity = torch.einsum("nd,ckd->nck", weak.embedding, weak.pivots) / self.settings.epsilon
        per_image = {"assignments": aligned.probabilities[:, :, None] * affinity.softmax(2)}
        confidence, labels = aligned.probabilities.max(1)
        return Targets(labels, confidence, per_image | {"rows": with_mass(weak.embedding)}, state=aligned.state)

    def losses(self, outputs: dict[str, Outputs], batch: Batch, targets: Targets) -> Tensors:
        """`loss_p` is half the mean square of `sums - assignment x row`, multiplied out so that this is never built."""
        sums, rows = outputs["labelled"].pivot_sums, targets.per_image["rows"]
        assert sums is not None
        shares = targets.per_image["assignments"].flatten(1)
        own = (shares.square().sum(1) * rows.square().sum(1)).mean()
        loss_p = (sums.square().sum() + own) / 2 - (sums.flatten(0, 1) * (shares.T @ rows)).sum() / len(rows)
        return super().losses(outputs, batch, targets) | {"loss_p": loss_p}

    def loss_weights(self) -> dict[str, Tensor | float]:
        return {"loss_p": self.settings.lambda_p}

    def metrics(self, targets: Targets, batch: Batch) -> Tensors:
        return super().metrics(targets, batch) | {"pivot_use": targets.per_image["assignments"].sum(0).flatten()}
