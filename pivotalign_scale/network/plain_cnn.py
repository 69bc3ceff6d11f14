"""What timm expects of a model, for our backbones: a sequence of blocks, average pooling and a linear head."""

from typing import Any

from timm.models import checkpoint_seq
from torch import Tensor, nn


class PlainCnn(nn.Module):
    def __init__(self, blocks: list[nn.Module], num_features: int, num_classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        self.num_features = self.head_hidden_size = num_features
        self.grad_checkpointing = False
        for module in self.blocks.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        self.reset_classifier(num_classes)

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"blocks": r"^blocks\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def forward_features(self, images: Tensor) -> Tensor:
        return checkpoint_seq(self.blocks, images) if self.grad_checkpointing else self.blocks(images)

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        # Unlike mean(), pooling hands back a channels-last gradient, which keeps the backward pass on fast kernels.
        features = nn.functional.adaptive_avg_pool2d(maps, 1).flatten(1)
        return features if pre_logits else self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def timm_settings(size: int) -> dict[str, Any]:
    return {
        "input_size": (3, size, size),
        "mean": (0.5, 0.5, 0.5),
        "std": (0.25, 0.25, 0.25),
        "crop_pct": 1.0,
        "num_classes": 1000,
        "first_conv": "blocks.0.0",
        "classifier": "head",
    }
