"""Loss scaling, clipping and the decision to accept a step, the same under every back end and all on the device."""

import torch
from torch import Tensor

from pivotalign_scale.engine.backends import Backend

STEPS_BEFORE_GROWTH = 2000


class GradientGuard:
    def __init__(self, backend: Backend, clip_norm: float | None, fp16: bool) -> None:
        self.backend, self.clip_norm, self.fp16 = backend, clip_norm, fp16
        self.loss_scale = torch.tensor(2.0**14 if fp16 else 1.0, device=backend.ranks.device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=backend.ranks.device)

    @torch.no_grad()
    def inspect(self, must_be_finite: Tensor) -> tuple[Tensor, Tensor]:
        """Unscale and clip the gradient. Returns whether all is finite on every rank, and the gradient's norm."""
        ranks, gradients = self.backend.ranks, self.backend.gradients()
        square = torch.nn.utils.get_total_norm(gradients, foreach=True).square()
        square, probe = ranks.sum(
            torch.stack([square if self.backend.sharded else square / ranks.size, must_be_finite])
        )
        norm = square.sqrt() / self.loss_scale
        accepted = (norm + probe).isfinite()
        if self.fp16 or self.clip_norm:
            clip = (self.clip_norm / (norm + 1e-6)).clamp_max(1) if self.clip_norm else 1
            torch._foreach_mul_(gradients, clip / self.loss_scale)
        if self.fp16:
            torch._amp_update_scale_(
                self.loss_scale, self.good_steps, (~accepted).float(), 2.0, 0.5, STEPS_BEFORE_GROWTH
            )
        return accepted, norm
