"""Four convolutions: enough for digits and Fashion-MNIST, in minutes on a laptop."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from pivotalign_scale.network.plain_cnn import PlainCnn, timm_settings

default_cfgs = generate_default_cfgs({"small_cnn": timm_settings(28)})


class ConvBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, batch_norm: bool, pool: bool = False) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            # Pooling first leaves a quarter of the work for the two layers after it.
            nn.MaxPool2d(2) if pool else nn.Identity(),
            nn.BatchNorm2d(outputs) if batch_norm else nn.GroupNorm(4, outputs),
            nn.ReLU(inplace=True),
        )


class SmallCnn(PlainCnn):
    def __init__(self, num_classes: int = 1000, in_chans: int = 3, width: int = 16, batch_norm: bool = True) -> None:
        blocks: list[nn.Module] = [
            ConvBlock(in_chans, width, batch_norm, pool=True),
            ConvBlock(width, 2 * width, batch_norm, pool=True),
            ConvBlock(2 * width, 4 * width, batch_norm, pool=True),
            ConvBlock(4 * width, 8 * width, batch_norm),
        ]
        super().__init__(blocks, 8 * width, num_classes)


@register_model
def small_cnn(pretrained: bool = False, **options: Any) -> SmallCnn:
    return build_model_with_cfg(SmallCnn, "small_cnn", pretrained, **options)
