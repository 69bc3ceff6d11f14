"""The peer and the views benchmark run, at a size too small to time."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import peer, views

pytestmark = pytest.mark.skipif(not peer.is_installed(), reason="pip install --no-deps semilearn")


@pytest.mark.parametrize("size", [32, 112])
def test_every_side_is_timed(size):
    result = views.measure(size, views.load_images(None, size, 4), rounds=2)
    assert set(result["pairs_per_s"]) == {"ours", "peer", "peer_bytes"}
    assert all(0 < rate["min"] <= rate["median"] <= rate["max"] for rate in result["pairs_per_s"].values())


@pytest.mark.parametrize(("weak_gradient", "passes"), [(True, [(10, True)]), (False, [(6, True), (4, False)])])
def test_a_peer_step_sends_every_view_and_updates_once(tmp_path, monkeypatch, weak_gradient, passes):
    file = tmp_path / "image.png"
    views.load_images(None, 32, 1)[0].save(file)
    model, seen, updates = peer.network("wrn_28_2", 32, 10), [], []
    model.register_forward_pre_hook(lambda _, inputs: seen.append((len(inputs[0]), torch.is_grad_enabled())))
    monkeypatch.setattr(peer, "network", lambda *_: model)
    step = peer.peer_step("wrn_28_2", 32, 10, [file], 2, 2, torch.device("cpu"), None, False, 0, weak_gradient)
    with register_optimizer_step_post_hook(lambda *_: updates.append(model.classifier.bias.abs().sum().item())):
        step()
    assert seen == passes
    assert len(updates) == 1 and updates[0] > 0
