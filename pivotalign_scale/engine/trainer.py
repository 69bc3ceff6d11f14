"""One optimizer step, and all the state that steps change."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor

from pivotalign_scale.config import Config, TrainConfig
from pivotalign_scale.distributed import Piece, Ranks
from pivotalign_scale.engine.backends import BACKENDS
from pivotalign_scale.engine.ema import Ema, Twin
from pivotalign_scale.engine.gradients import GradientGuard
from pivotalign_scale.engine.optimizer import MOMENTS, start_state
from pivotalign_scale.engine.statistics import Statistics
from pivotalign_scale.errors import UserError
from pivotalign_scale.loading.plan import Batch
from pivotalign_scale.methods import Method
from pivotalign_scale.network import Network, Outputs
from pivotalign_scale.run_folder import Checkpoint
from pivotalign_scale.schedules import ema_decay, learning_rate


class StepResult(NamedTuple):
    """All on the device."""

    scalars: dict[str, Tensor]
    targets: Any
    accepted: Tensor


class Trainer:
    def __init__(self, config: Config, network: Network, method: Method, ranks: Ranks) -> None:
        self.config, self.method, self.ranks = config, method, ranks
        twin = Twin.of(network)
        _apply_options(config, network, method, ranks.device)
        self.backend = BACKENDS[config.train.backend](network.train(), config.optimizer, ranks)
        for holder in set(self.backend.holders.values()):
            start_state(self.backend.optimizer, holder, config.optimizer)
        self.guard = GradientGuard(self.backend, config.optimizer.clip_norm, config.train.precision == "fp16")
        self.statistics = Statistics(network, ranks.device)
        self.ema = Ema(twin, self.backend)
        self.micro_batches = count_micro_batches(config.train, ranks.size)

    def step(self, step: int, batch: Batch) -> StepResult:
        """Fixed shapes throughout, and under DDP nothing is read back from the device."""
        method, backend, count = self.method, self.backend, self.micro_batches
        self._begin(step)
        gathered_bank = method.start_gather()
        views = {name: images.chunk(count) for name, images in batch.views.items()}

        # Targets are made once for the rank's whole share, so accumulation does not change them.
        weak = targets = None
        if "weak" in views and (count > 1 or "weak" not in method.gradient_views):
            weak = self._without_gradient(views["weak"])

        losses, labelled = [], []
        for index, labels in enumerate(batch.labels.chunk(count)):
            with backend.micro_batch(last=index == count - 1):
                outputs = self._jointly({name: views[name][index] for name in method.gradient_views})
                if "weak" in views and targets is None:
                    weak = weak or outputs["weak"].detach()
                    targets = method.targets(weak, gathered_bank())
                rows = len(batch.hidden_labels) // count
                parts = method.losses(outputs, labels, targets, slice(index * rows, (index + 1) * rows))
                total = method.total(parts)
                backend.backward(total * (self.guard.loss_scale / count))
            losses.append(torch.stack([total, *parts.values()]).detach())
            labelled.append(outputs["labelled"].embedding.detach())

        with torch.no_grad():
            mean_losses = torch.stack(losses).mean(0)
            checked = [mean_losses, self.statistics.current(), *labelled, *(weak or ())]
            accepted, norm = self.guard.inspect(torch.stack([tensor.sum() for tensor in checked]).sum())
            backend.step(accepted)
            self.statistics.keep_if(accepted)
            self.ema.update(ema_decay(self.config.train.ema, step), self.statistics.kept)
            method.commit(step, targets, torch.cat(labelled), batch.labels, accepted)
        scalars = dict(zip(["loss", *parts], mean_losses, strict=True)) | {"gradient_norm": norm}
        return StepResult(scalars, targets, accepted)

    def state(self) -> dict[str, Piece]:
        """Everything that a later step depends on. The data, the rate and the random numbers follow from the step."""
        backend = self.backend
        groups = {"weights": backend.weights(), "ema": self.ema.pieces, "method": self.method.state()}
        for moment in MOMENTS[self.config.optimizer.name]:
            held = {name: backend.optimizer.state[holder][moment] for name, holder in backend.holders.items()}
            groups[moment] = {name: backend.piece(name, tensor) for name, tensor in held.items()}
        state = {f"{group}/{name}": piece for group, pieces in groups.items() for name, piece in pieces.items()}
        shared = {"loss_scale": self.guard.loss_scale, "good_steps": self.guard.good_steps}
        if counters := self._adam_steps():
            shared["adam_step"] = counters[0]
        state |= {name: Piece(tensor, replicated=True) for name, tensor in shared.items()}
        return state | {name: Piece(own, self.ranks.rank * len(own)) for name, own in self._per_rank().items()}

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> None:
        state = self.state()
        if checkpoint.world_size != self.ranks.size:
            for name, own in self._per_rank().items():
                del state[name]
                if len(own):
                    own.copy_(checkpoint.read(name).view(checkpoint.world_size, -1).mean(0))
        checkpoint.load_into(state)
        for counter in self._adam_steps():
            counter.copy_(state["adam_step"].tensor)
        self.statistics.restore()
        self.backend.publish_weights()

    def _per_rank(self) -> dict[str, Tensor]:
        return {"statistics": self.statistics.kept, "ema_statistics": self.ema.statistics}

    def _adam_steps(self) -> list[Tensor]:
        return [state["step"] for state in self.backend.optimizer.state.values() if "step" in state]

    def _begin(self, step: int) -> None:
        steps = int(self.config.train.steps)
        self.method.begin(step / steps)
        rate = learning_rate(self.config.optimizer, step, steps)
        for group in self.backend.optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        # Drop-path and dropout then depend on the step alone, and there is no generator state to save.
        device = self.ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(
            int(np.random.SeedSequence([self.config.seed, step, self.ranks.rank]).generate_state(1)[0])
        )

    def _jointly(self, views: dict[str, Tensor]) -> dict[str, Outputs]:
        """One forward pass, so that BatchNorm sees the same mix of views on every rank."""
        logits, embedding, pivots = self.backend.model(torch.cat(list(views.values())))
        sizes = [len(images) for images in views.values()]
        parts = zip(views, logits.split(sizes), embedding.split(sizes), strict=True)
        return {name: Outputs(own_logits, own_embedding, pivots) for name, own_logits, own_embedding in parts}

    @torch.no_grad()
    def _without_gradient(self, micro_batches: tuple[Tensor, ...]) -> Outputs:
        with self.ema.whole() if self.config.method.teacher else nullcontext(self.backend.model) as network:
            logits, embeddings, pivots = zip(*map(network, micro_batches), strict=True)
        return Outputs(torch.cat(logits), torch.cat(embeddings), pivots[0])


def count_micro_batches(train: TrainConfig, ranks: int) -> int:
    """The fewest equal parts of a rank's share that are no larger than `train.micro_batch`."""
    lanes = train.batch_size // ranks
    limit = train.micro_batch or lanes
    return next(count for count in range(1, lanes + 1) if lanes % count == 0 and lanes <= count * limit)


def _apply_options(config: Config, network: Network, method: Method, device: torch.device) -> None:
    train = config.train
    if train.activation_checkpointing and not config.model.freeze:
        try:
            network.backbone.set_grad_checkpointing(True)  # type: ignore[operator]
        except (AttributeError, AssertionError) as error:
            raise UserError(f"{config.model.backbone} does not offer train.activation_checkpointing.") from error
    if train.sync_batchnorm and device.type == "cuda":
        # timm's version, as torch's would drop the activation from timm's fused BatchNorm layers.
        network.backbone = convert_sync_batchnorm(network.backbone)
    if train.compile:
        network.backbone.compile(dynamic=False)
        method.targets = torch.compile(method.targets, dynamic=False)  # type: ignore[method-assign]
