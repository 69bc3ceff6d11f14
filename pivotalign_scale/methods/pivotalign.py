"""PivotAlign (Yi et al., 2025), Algorithm 1. docs/method.md says which parts are our reconstruction."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from pivotalign_scale.config import Loops, NonNegative, Resolved, Retunable, Share
from pivotalign_scale.data.loader import Batch
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.methods import sinkhorn
from pivotalign_scale.methods.alignment import Aligned
from pivotalign_scale.methods.bank import BankMethod, without_unfilled
from pivotalign_scale.methods.base import DataInfo, Targets
from pivotalign_scale.methods.losses import contrastive_loss, mean_positive, pivot_loss, pivot_sums
from pivotalign_scale.methods.sinkhorn import assign
from pivotalign_scale.models import Outputs, Tensors


class PivotAlign(BankMethod):
    class Settings(BankMethod.Settings):
        late_alpha: Share | None = None
        """A value that `alpha` moves to over the first half of the steps."""
        beta: Share = 0.5
        """Contrast weight of two images that share a class but no pivot."""
        epsilon: Annotated[float, Field(ge=0.001)] = 0.05
        """Entropy of the pivot assignment; smaller is harder."""
        cluster_power: Annotated[float, Field(gt=0, le=1000)] = 2.0
        """Power of Algorithm 3's kernel. The pseudo-code can be read as 1 or as 1 / epsilon."""
        assignment: Literal["printed", "strict"] = "strict"
        """Whether Algorithm 2 may move mass to other classes' pivots before masking it."""
        sinkhorn_iterations: Loops = 3
        """Iterations a step; each step starts from the last one's solution."""
        cluster_slices: Loops = 1
        """Above 1, Algorithm 3 takes one iteration a step, on one of this many slices of the bank. For large banks."""
        lambda_p: Retunable[NonNegative] = 1.0
        """Weight of the pivot loss. It has no ramp, as it is what teaches the pivots."""
        labelled_rows: bool = True
        """Labelled images count as confident rows, in the pivot loss and in the bank. The print has none there."""
        own_key: bool = True
        """An image's weak embedding is a key of its contrastive loss. The print has only the bank's."""

        def unused(self) -> dict[str, str]:
            # Algorithm 3 uses the prior even without alignment, and these priors follow the running mean.
            if self.align or self.class_prior in ("shrunk", "square_root", "tempered"):
                return {}
            return {"align_window": "method.align is false"}

    settings: Settings
    uses_pivots = True
    # Both Sinkhorn problems change little in a step, so each starts from its last solution.
    scaling: Tensor
    potentials: Tensor

    def __init__(self, config: Resolved, data: DataInfo, ranks: Ranks) -> None:
        super().__init__(config, data, ranks)
        # For the two large matrix products. Not fp16, which has no room for LOG_ZERO.
        self.product_dtype = torch.bfloat16 if config.train.precision == "bf16" else None
        self.bank = self.create_bank(self.settings.labelled_rows, label=torch.tensor(0), confident=torch.tensor(False))
        slices, lanes = self.settings.cluster_slices, config.train.batch_size // ranks.size
        self.slices = sinkhorn.Slices(slices, self.classes, lanes) if slices > 1 else None
        self.register_buffer("scaling", torch.ones(self.classes))
        self.register_buffer("potentials", torch.zeros(self.classes, config.model.pivots_per_class))

    @property
    def alpha(self) -> Tensor | float:
        """New pivots are random, so their cluster labels earn a larger share only with time."""
        early, late = self.settings.alpha, self.settings.late_alpha
        return early if late is None else early + (late - early) * (2 * self.progress).clamp_max(1)

    def targets(self, weak: Outputs, batch: Batch, bank: Tensors) -> Targets:
        bank, aligned = without_unfilled(bank), self.alignment(weak.logits)
        keys = bank["embedding"].to(dtype=self.product_dtype)
        clusters, state = self._cluster_labels(weak, keys, bank["filled"], aligned)
        mixed = self.alpha * aligned.probabilities + (1 - self.alpha) * clusters
        labels, mask, per_image, *_ = self.thresholded(mixed, batch)

        affinity = self._affinity(weak.embedding, labels, weak.pivots)
        bank_affinity = self._affinity(bank["embedding"], bank["label"], weak.pivots)
        potentials = self._potentials(affinity, labels, mask, bank_affinity, bank)
        assignments = assign(affinity, labels, potentials)
        bank_assignments = assign(bank_affinity, bank["label"], potentials) * bank["confident"][:, None]

        sums, masses = pivot_sums(bank["embedding"], bank["label"], bank_assignments, self.classes)
        own_keys = weak.embedding if self.settings.own_key else None
        positives = mean_positive(own_keys, labels, assignments, mask, sums, masses, self.settings.beta)
        per_image |= {"embedding": weak.embedding, "clusters": clusters}
        return Targets(
            labels,
            mask,
            per_image | {"assignments": assignments, "positives": positives},
            shared={"pivots": weak.pivots, "keys": keys, "filled": bank["filled"]},
            state=aligned.state | state | {"potentials": potentials},
        )

    def losses(self, outputs: dict[str, Outputs], batch: Batch, targets: Targets) -> Tensors:
        labelled, strong, t = outputs["labelled"], outputs["strong"], self.settings.temperature
        own, shared = targets.per_image, targets.shared
        weak = outputs["weak"].embedding if self.weak_gradient else own["embedding"]
        assigned = targets.labels, own["assignments"], targets.mask
        classes, assignments, mask = assigned
        if self.settings.labelled_rows:  # Without them, random pivots can keep every image unconfident.
            affinity = self._affinity(labelled.embedding.detach(), batch.labels, shared["pivots"])
            known = batch.labels, assign(affinity, batch.labels, targets.state["potentials"]), batch.labels >= 0
            classes, assignments, mask = map(torch.cat, zip(known, assigned, strict=True))
            weak = torch.cat([labelled.embedding, weak])
        loss_p = pivot_loss(weak, strong.pivots, classes, assignments, mask, t)
        if not self.weak_gradient:
            # The weak view then teaches only the pivots, so the strong one teaches the network. If it moved the
            # pivots too, its noise would draw those of a class together.
            loss_p = loss_p + pivot_loss(strong.embedding, strong.pivots.detach(), *assigned, t)
        own_keys = own["embedding"] if self.settings.own_key else None
        loss_c = contrastive_loss(strong.embedding, own_keys, own["positives"], shared["keys"], shared["filled"], t)
        return super().losses(outputs, batch, targets) | {"loss_p": loss_p, "loss_c": loss_c}

    def loss_weights(self) -> dict[str, Tensor | float]:
        return super().loss_weights() | {"loss_p": self.settings.lambda_p}

    def metrics(self, targets: Targets, batch: Batch) -> Tensors:
        shares = self.without_known_labels(targets, batch).mask[:, None] * targets.per_image["assignments"]
        use = torch.zeros_like(self.potentials).index_add_(0, targets.labels, shares)
        return super().metrics(targets, batch) | {"pivot_use": use.flatten()}

    def metrics_when_logging(self, targets: Targets) -> dict[str, float]:
        """Mean cosine distance between pivots of different classes, and of one class."""
        classes, per_class, _ = (pivots := targets.shared["pivots"]).shape
        # The sum of all dot products in a set of vectors is the squared length of their sum.
        within, everything = pivots.sum(1).square().sum().item(), pivots.sum((0, 1)).square().sum().item()
        distances = {"pivot_separation": 1 - (everything - within) / max(1, classes * (classes - 1) * per_class**2)}
        if per_class > 1:
            distances["pivot_spread"] = 1 - (within - classes * per_class) / (classes * per_class * (per_class - 1))
        return distances

    def commit(self, step: Tensor, targets: Targets, labelled: Outputs, batch: Batch, accepted: Tensor) -> None:
        super().commit(step, targets, labelled, batch, accepted)
        self.bank.push(
            step,
            {"embedding": labelled.embedding, "label": batch.labels, "confident": batch.labels >= 0},
            {"embedding": targets.per_image["embedding"], "label": targets.labels, "confident": targets.mask},
            accepted,
        )

    def _cluster_labels(self, weak: Outputs, keys: Tensor, filled: Tensor, aligned: Aligned) -> tuple[Tensor, Tensors]:
        """Algorithm 3 and its new state, with each rank working on its own batch and bank rows."""
        settings, count, ranks = self.settings, len(weak.embedding), self.ranks
        keys, filled = self.bank.own(keys), self.bank.own(filled)
        if self.slices is not None:
            keys, filled = self.slices.take(keys, filled)
        rows = torch.cat([weak.embedding.to(keys.dtype), keys])
        kernel = sinkhorn.class_kernel(rows, weak.pivots, settings.temperature, settings.cluster_power)
        # Every slice comes with a batch, and together those weigh as much as one.
        mass = torch.cat([kernel.new_full((count,), 1 / settings.cluster_slices), filled])
        prior, strength, state = aligned.prior, aligned.strength, {}
        if self.slices is None:
            iterations = settings.sinkhorn_iterations
            scaling = sinkhorn.scale_columns(kernel, mass, prior, self.scaling, iterations, ranks, strength)
        else:
            sums, turn = self.slices.renewed(sinkhorn.column_sums(kernel, mass, self.scaling, ranks))
            scaling, state = (
                sinkhorn.scaling_for(prior, sums.sum(0), strength),
                {"slices.sums": sums, "slices.turn": turn},
            )
        return sinkhorn.cluster_labels(kernel[:count], scaling), state | {"scaling": scaling}

    def _affinity(self, embeddings: Tensor, labels: Tensor, pivots: Tensor) -> Tensor:
        return sinkhorn.own_similarities(embeddings, labels, pivots) / self.settings.epsilon

    def _potentials(
        self, affinity: Tensor, labels: Tensor, mask: Tensor, bank_affinity: Tensor, bank: Tensors
    ) -> Tensor:
        """Algorithm 2, on every rank's batch rows and the whole bank."""
        batch = self.ranks.gather(torch.column_stack([affinity, labels, mask]))
        return sinkhorn.solve_potentials(
            torch.cat([batch[:, :-2], bank_affinity]),
            torch.cat([batch[:, -2].long(), bank["label"]]),
            torch.cat([batch[:, -1].bool(), bank["confident"]]),
            self.potentials,
            self.settings.sinkhorn_iterations,
            strict=self.settings.assignment == "strict",
        )
