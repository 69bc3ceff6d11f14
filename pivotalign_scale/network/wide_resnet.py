"""The pre-activation Wide ResNets (Zagoruyko and Komodakis, 2016) that semi-supervised papers report on."""

from typing import Any

from timm.layers import DropPath
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from pivotalign_scale.network.plain_cnn import PlainCnn, timm_settings

BLOCKS_PER_STAGE = 4
default_cfgs = generate_default_cfgs(
    {"wrn_28_2": timm_settings(32), "wrn_28_8": timm_settings(32), "wrn_37_2": timm_settings(96)}
)


def _activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, drop_path: float) -> None:
        super().__init__()
        self.activation = _activation(inputs)
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            _activation(outputs),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            DropPath(drop_path),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, maps: Tensor) -> Tensor:
        activated = self.activation(maps)
        return self.residual(activated) + (maps if self.shortcut is None else self.shortcut(activated))


class WideResNet(PlainCnn):
    def __init__(
        self,
        strides: tuple[int, ...],
        widen: int,
        num_classes: int = 1000,
        in_chans: int = 3,
        drop_path_rate: float = 0.0,
    ) -> None:
        channels = 16
        blocks: list[nn.Module] = [nn.Sequential(nn.Conv2d(in_chans, channels, 3, padding=1, bias=False))]
        depth = len(strides) * BLOCKS_PER_STAGE
        for index in range(depth):
            stage, position = divmod(index, BLOCKS_PER_STAGE)
            outputs = 16 * widen * 2**stage
            stride = 1 if position else strides[stage]
            blocks.append(WideBlock(channels, outputs, stride, drop_path_rate * index / (depth - 1)))
            channels = outputs
        super().__init__([*blocks, _activation(channels)], channels, num_classes)


@register_model
def wrn_28_2(pretrained: bool = False, **options: Any) -> WideResNet:
    return build_model_with_cfg(WideResNet, "wrn_28_2", pretrained, strides=(1, 2, 2), widen=2, **options)


@register_model
def wrn_28_8(pretrained: bool = False, **options: Any) -> WideResNet:
    return build_model_with_cfg(WideResNet, "wrn_28_8", pretrained, strides=(1, 2, 2), widen=8, **options)


@register_model
def wrn_37_2(pretrained: bool = False, **options: Any) -> WideResNet:
    return build_model_with_cfg(WideResNet, "wrn_37_2", pretrained, strides=(2, 2, 2, 2), widen=2, **options)
