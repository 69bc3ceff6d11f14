"""PyTorch's fully sharded data parallelism: each parameter is cut along its first dimension."""

import math
from typing import Any

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor, nn

from pivotalign_scale.config import OptimizerConfig
from pivotalign_scale.distributed import Piece
from pivotalign_scale.engine.backends.base import Backend
from pivotalign_scale.engine.optimizer import create_optimizer
from pivotalign_scale.network import Network


class Fsdp2(Backend):
    def prepare(self, network: Network, config: OptimizerConfig) -> None:
        # Accelerate promotes only GPU jobs to FSDP, and would silently give a CPU job DDP. Device and gloo stay.
        PartialState().distributed_type = DistributedType.MULTI_GPU
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=_block_classes(network.backbone),
            reshard_after_forward=True,
        )
        self.accelerator = Accelerator(cpu=self.ranks.device.type == "cpu", mixed_precision="no", fsdp_plugin=plugin)
        self.optimizer = create_optimizer(network, config, fused=False)
        self.model, _ = self.accelerator.prepare(network, self.optimizer)
        self.holders = dict(network.named_parameters())
        self.require(all(hasattr(holder, "placements") for holder in self.holders.values()), "FSDP2")

    def piece(self, name: str, like_holder: Any) -> Piece:
        rows_per_rank = math.ceil(len(like_holder) / self.ranks.size)
        return Piece(like_holder.to_local(), self.ranks.rank * rows_per_rank * math.prod(like_holder.shape[1:]))

    def gradients(self) -> list[Tensor]:
        return [
            self.piece(name, holder.grad).tensor for name, holder in self.holders.items() if holder.grad is not None
        ]

    def step(self, accepted: Tensor) -> None:
        if accepted:
            self.optimizer.step()
        self.optimizer.zero_grad()


def _block_classes(backbone: nn.Module) -> list[str]:
    """A backbone's repeated blocks, which are gathered one at a time: the compound modules in its sequences."""
    sequences = [module for module in backbone.modules() if type(module) in (nn.Sequential, nn.ModuleList)]
    blocks = [block for sequence in sequences for block in sequence.children() if len(list(block.parameters())) > 2]
    return sorted({type(block).__name__ for block in blocks if not type(block).__module__.startswith("torch.")})
