"""The label-free map of frozen features."""

import pytest
import torch
from torch.nn.functional import normalize

from pivotalign_scale import load
from pivotalign_scale.frozen.fitting import neighbour_whitening
from pivotalign_scale.runs import RunFolder
from tests.runs import assert_same_run, tiny, train, weights


def features_with_a_loud_nuisance(images=600, classes=6, width=32):
    """Classes differ in the first 8 directions. The views differ, twice as much, in the last 4."""
    torch.manual_seed(0)
    labels = torch.arange(images) % classes
    features = 0.4 * torch.randn(images, 1, width).repeat(1, 4, 1)
    features[:, :, :8] += torch.randn(classes, 8)[labels, None]
    features[:, :, -4:] += 2 * torch.randn(images, 4, 4)
    return features + 3, labels


def one_shot_accuracy(features, labels):
    units = normalize(features - features.mean(0))
    return ((units @ units[: labels.max() + 1].T).argmax(1) == labels).float().mean()


def test_it_quietens_what_differs_between_views():
    features, labels = features_with_a_loud_nuisance()
    mapped = features @ neighbour_whitening(features, 6)
    assert one_shot_accuracy(features[:, 0], labels) < 0.6 and one_shot_accuracy(mapped[:, 0], labels) > 0.85


def test_it_does_not_depend_on_the_scale_or_the_order_of_the_features():
    features, _ = features_with_a_loud_nuisance()
    other = 100 * features[torch.randperm(len(features))]
    torch.testing.assert_close(neighbour_whitening(other, 6), neighbour_whitening(features, 6), atol=1e-3, rtol=0)


def test_no_direction_is_lost_even_with_fewer_images_than_features():
    features, _ = features_with_a_loud_nuisance(40, 2, width=256)
    assert torch.linalg.cond(neighbour_whitening(features, 2)) < 50


def test_a_small_pool_is_left_as_it_is():
    assert neighbour_whitening(features_with_a_loud_nuisance(39, 2)[0], 2).equal(torch.eye(32))


def test_identical_images_give_a_finite_map():
    assert neighbour_whitening(torch.ones(50, 4, 8), 2).isfinite().all()


def test_a_run_trains_on_the_map_and_keeps_it(digits, tmp_path):
    train(tiny(digits, tmp_path / "backbone"))
    frozen = [
        f"model={{freeze: true, anchor: false, whiten: true, init_from: {tmp_path}/backbone}}",
        f"data.cache_dir={tmp_path}",
    ]
    for name, stop_after in [("whole", None), ("stopped", 5)]:
        train(tiny(digits, tmp_path / name, *frozen, "train.steps=50"), stop_after)
    matrix = weights(tmp_path / "whole")["whitening.weight"]
    assert not matrix.equal(torch.eye(len(matrix)))
    assert load(tmp_path / "stopped").network.encoder.whitening.weight.equal(matrix)
    assert load(tmp_path / "whole").evaluate().top1 == pytest.approx(RunFolder(tmp_path / "whole").summary()["top1"])
    train(tiny(digits, tmp_path / "stopped", *frozen, "train.steps=50"))
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
