"""Values that are a function of the step, and so need no saved state."""

import math

from pivotalign_scale.config import MethodConfig, OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    warmup = round(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    if config.schedule == "fixmatch":
        return config.lr * math.cos(7 * math.pi * done / 16)
    return config.lr * (1 + math.cos(math.pi * done)) / 2


def ema_decay(decay: float, step: int) -> float:
    """Lower at first, or a short run's average would be mostly its random start."""
    return min(decay, (1 + step) / (10 + step))


def classifier_share(config: MethodConfig, progress: float) -> float:
    """Alpha. New pivots are random, so their cluster labels earn a larger share only with time."""
    late = config.alpha if config.late_alpha is None else config.late_alpha
    return config.alpha + (late - config.alpha) * min(1, 2 * progress)
