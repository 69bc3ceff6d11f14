"""The trainer's step: against a plain PyTorch loop, and what it overlaps."""

import copy
import json

import pytest
import torch
from torch.nn.functional import cross_entropy

from benchmarks.forked import ForkedRanks
from pivotalign_scale.config import load_config
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.engine.job import Job, Session
from pivotalign_scale.schedules import ema_decay, learning_rate
from tests.runs import tiny, wait_until

VIT = ["model.backbone=vit_tiny_patch16_224", "model.options={depth: 3, embed_dim: 24, patch_size: 4}"]


def plain_groups(network):
    """Decay 0.5 over three blocks, with the top one at 0.3 of the heads' rate."""
    for name, parameter in network.named_parameters():
        if name.startswith("backbone.blocks."):
            scale = 0.3 * 0.5 ** (2 - int(name.split(".")[2]))
        elif name.startswith("backbone."):
            scale = 0.3 if name.startswith("backbone.norm") else 0.3 * 0.5**3
        else:
            scale = 1.0
        decayed = parameter.ndim > 1 and not name.endswith(("pos_embed", "cls_token"))
        yield {"params": [parameter], "scale": scale, "weight_decay": 0.1 if decayed else 0.0}


@pytest.mark.parametrize("name, rate", [("sgd", 0.1), ("adamw", 1e-3)])
@pytest.mark.parametrize("micro_batch", [8, 2])
def test_the_step_equals_a_plain_loop(digits, tmp_path, name, rate, micro_batch):
    optimizer = f"optimizer={{name: {name}, lr: {rate}, momentum: 0.8, weight_decay: 0.1, warmup: 0.2}}"
    scaling = "optimizer={layer_decay: 0.5, backbone_lr_scale: 0.3, clip_norm: 0.5}"
    # Without the keys' bias, whose gradient is pure rounding error that AdamW would blow up.
    settings = [*VIT, "model.options.qkv_bias=false", optimizer, scaling, f"train.micro_batch={micro_batch}"]
    session = Session(Job(load_config("digits", tiny(digits, tmp_path, "method.name=supervised", *settings)), Ranks()))
    config, trainer = session.job.config, session.trainer
    network = copy.deepcopy(trainer.backend.model)
    average, start = (copy.deepcopy(network.state_dict()) for _ in range(2))
    if name == "sgd":
        plain = torch.optim.SGD(plain_groups(network), momentum=0.8, nesterov=True)
    else:
        plain = torch.optim.AdamW(plain_groups(network), betas=(0.8, 0.999))

    for step, batch in enumerate(session.feed.batches(range(10))):
        result = trainer.step(step, batch)
        for group in plain.param_groups:
            group["lr"] = group["scale"] * learning_rate(config.optimizer, step, 10)
        plain.zero_grad()
        cross_entropy(network(batch.views["labelled"]).logits, batch.labels).backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        plain.step()
        for key, value in network.state_dict().items():
            average[key].lerp_(value, 1 - ema_decay(config.train.ema, step))
        assert norm > 0.5 and result.scalars["gradient_norm"].item() == pytest.approx(norm.item(), rel=1e-4)

    torch.testing.assert_close(trainer.backend.model.state_dict(), network.state_dict(), atol=2e-6, rtol=0)
    torch.testing.assert_close(session.final_weights(), average, atol=2e-6, rtol=0)
    moved = [(average[key] - start[key]).abs().max() > 2e-5 for key in start if start[key].ndim > 1]
    assert all(moved), "the tolerance must be far smaller than the steps"


def _step_with_a_late_rank(overrides, folder):
    ranks = Ranks.join(timeout_s=60)
    session, events = Session(Job(load_config("digits", overrides), ranks)), []
    method = session.trainer.method
    start_gather = method.start_gather

    def watched_gather():
        if not ranks.is_main:
            wait_until((folder / "forward-0").exists, 30)
        wait = start_gather()
        events.append("start")
        return lambda: (events.append("wait"), wait())[1]

    def after_forward(*_):
        events.append("forward")
        (folder / f"forward-{ranks.rank}").touch()

    method.start_gather = watched_gather
    session.trainer.backend.model.register_forward_hook(after_forward)
    assert session.trainer.step(0, next(session.feed.batches(range(1)))).accepted
    (folder / f"events-{ranks.rank}").write_text(json.dumps(events))


def test_the_banks_gather_overlaps_the_forward_pass(digits, tmp_path):
    """Rank 1 joins the gather only after rank 0's forward pass, so a gather that blocked would never end."""
    overrides = tiny(digits, tmp_path, "method.weak_gradient=false")
    ForkedRanks(2, tmp_path / "log", _step_with_a_late_rank, overrides, tmp_path).finish()
    assert json.loads((tmp_path / "events-0").read_text()) == ["start", "forward", "forward", "wait"]
