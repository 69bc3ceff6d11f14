"""Typed settings, and the recipes that fill them."""

from pivotalign_scale.config.recipes import load_config
from pivotalign_scale.config.schema import (
    Config,
    DataConfig,
    MethodConfig,
    ModelConfig,
    OptimizerConfig,
    TrainConfig,
    ViewsConfig,
)

__all__ = [
    "Config",
    "DataConfig",
    "MethodConfig",
    "ModelConfig",
    "OptimizerConfig",
    "TrainConfig",
    "ViewsConfig",
    "load_config",
]
