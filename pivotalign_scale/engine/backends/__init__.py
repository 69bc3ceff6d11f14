"""DDP, FSDP2 and DeepSpeed behind one interface. Each one's quirks stay in its own file."""

from pivotalign_scale.engine.backends.base import Backend
from pivotalign_scale.engine.backends.ddp import Ddp
from pivotalign_scale.engine.backends.fsdp2 import Fsdp2
from pivotalign_scale.engine.backends.zero import Zero1, Zero2, Zero3

BACKENDS: dict[str, type[Backend]] = {"ddp": Ddp, "fsdp2": Fsdp2, "zero1": Zero1, "zero2": Zero2, "zero3": Zero3}

__all__ = ["BACKENDS", "Backend"]
