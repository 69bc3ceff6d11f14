"""An export is kept only if it answers as the run's network does."""

from collections.abc import Callable

import torch
from torch import Tensor

from pivotalign_scale.errors import UserError
from pivotalign_scale.network import Network

TOLERANCE = 1e-3


def trial_images(network: Network, count: int) -> Tensor:
    size, channels = network.spec.preprocessing.size, network.spec.preprocessing.channels
    return torch.randint(256, (count, channels, size, size), generator=torch.Generator().manual_seed(count)).float()


@torch.no_grad()
def check_parity(network: Network, exported: Callable[[Tensor], Tensor]) -> float:
    """The largest difference between the two's logits, at two batch sizes."""
    batches = [trial_images(network, count) for count in (1, 5)]
    expected = torch.cat([network(images).logits for images in batches])
    gap = (torch.cat([exported(images) for images in batches]) - expected).abs().max().item()
    if not gap <= TOLERANCE * max(1, expected.abs().max().item()):
        raise UserError(
            f"The exported {network.spec.backbone} differs from the run's by {gap:.2g} in a logit, so nothing was "
            "written. Try the other format."
        )
    return gap
