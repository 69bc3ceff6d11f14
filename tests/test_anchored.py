"""The default on a frozen backbone. Here an image's pixels are its features, so a test can lay out the classes."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from torch.nn.functional import normalize, one_hot

import pivotalign_scale as pa
from pivotalign_scale.config.recipes import load_config
from pivotalign_scale.data.shards import open_dataset
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.frozen.fallback import LabelCheck
from pivotalign_scale.frozen.reduction import MOST_LABELS, enough_labels, part_weights, reduction
from pivotalign_scale.methods.alignment import _tempered
from pivotalign_scale.models import _centre_mean
from pivotalign_scale.models.anchor import LABEL_RIDGE, POOL_RIDGE, VOTE_SHARPNESS, Anchor, with_mass
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.training.setup import Setup
from tests.runs import assert_same_run, metrics_of, train, trainer_for, weights

SHARES = [0.6, 0.25, 0.15]


class Pixels(torch.nn.Module):
    def forward(self, pixels):
        return pixels[:, 0].flatten(1)


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    """Three classes of unequal size, each of two groups, in so much noise that four labels do not find them."""
    random, root = np.random.default_rng(0), tmp_path_factory.mktemp("blobs") / "set"
    centres = random.normal(size=(3, 1, 8, 8)) * 9 + random.normal(size=(3, 2, 8, 8)) * 7

    for split, count in ("train", 900), ("test", 400):
        for number, label in enumerate(random.choice(3, count, p=SHARES)):
            pixels = 128 + centres[label, random.integers(2)] + random.normal(size=(8, 8)) * 22
            (folder := root.with_name("files") / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    pa.prepare(root.with_name("files"), root)
    return root


def settings(root, run_dir, *more):
    return [
        f"data={{root: {root}, cache_dir: {root.parent}/cache, labels: 12}}",
        f"model={{backbone: '{__name__}:Pixels', pretrained: false, pivots_per_class: 2}}",
        "views.size=8",
        "train={steps: 150, precision: fp32, trackers: []}",
        f"run_dir={run_dir}",
        *more,
    ]


def run(root, run_dir, *more, stop_after=None):
    return train(settings(root, run_dir, *more), stop_after, recipe="frozen")


@pytest.fixture(scope="module")
def default(blobs, tmp_path_factory):
    run(blobs, folder := tmp_path_factory.mktemp("default"))
    return RunFolder(folder)


def test_the_pool_helps_and_the_pivots_learn_its_shares_from_balanced_labels(default):
    summary = default.summary()
    assert default.config().method.name == "anchored"
    assert summary["top1"] > summary["labels_only_top1"] + 5
    assert summary["label_check"]["trust"] > 0.5 and summary["job_seconds"] > summary["train_seconds"]
    # Alignment gives the doubtful images a little to the smaller classes.
    assert weights(default.path)["pivots"][:, :, -1].sum(1).tolist() == pytest.approx(SHARES, abs=0.08)


def test_the_pivots_of_a_class_part_its_groups(default):
    pivots = pa.load(default.path).network.heads.unit_pivots()
    assert ((pivots[:, 0] * pivots[:, 1]).sum(1) < 0.8).all()


def test_the_labels_only_score_is_that_of_a_supervised_run(blobs, default, tmp_path, capsys):
    assert run(blobs, tmp_path, "method.name=supervised")["top1"] == default.summary()["labels_only_top1"]
    alone, ours = weights(tmp_path), weights(default.path)
    assert alone["classifier.weight"].any()
    for name in "classifier.weight", "neck.hidden.weight", "anchor.weight":
        torch.testing.assert_close(ours[name], alone[name], atol=1e-6, rtol=0)
    assert "The labels alone" not in capsys.readouterr().out
    run(blobs, default.path)
    assert f"The labels alone give {default.summary()['labels_only_top1']:.2f}%" in capsys.readouterr().out


def test_pivots_that_the_labels_contradict_lose_their_vote(blobs, tmp_path, capsys, monkeypatch):
    misled = "data.labels=45", "method.class_prior=[1, 1, 100]"
    summary = run(blobs, tmp_path / "guarded", *misled)
    assert (
        summary["label_check"]["trust"] < 0.01
        and "0% of their vote, as the labelled images contradict" in capsys.readouterr().out
    )
    assert summary["top1"] == pytest.approx(summary["labels_only_top1"], abs=1)
    assert pa.load(tmp_path / "guarded").evaluate().top1 == pytest.approx(summary["top1"])
    monkeypatch.setattr(LabelCheck, "trust", 1.0)
    assert run(blobs, tmp_path / "unguarded", *misled)["top1"] < summary["top1"] - 30


def test_trust_falls_only_with_evidence():
    tallies = (0, 0), (3, 0), (0, 1), (5, 5), (0, 4), (1, 9)
    assert [LabelCheck(50, 9, *tally).trust for tally in tallies] == pytest.approx([1, 1, 1, 1, 2 / 16, 22 / 1024])
    assert [LabelCheck(50, lead, 0, 0).trust for lead in (-1, 1, 2.5, 4, None)] == [0, 0, 0.5, 1, 1]


def test_labels_that_say_nothing_leave_the_pivots_no_vote(blobs, tmp_path, capsys):
    names = open_dataset(blobs).pool.names()
    drawn = np.random.default_rng(0).permutation(len(names))[:60]
    (table := tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{names[i]},{i % 3}\n" for i in drawn))
    summary = run(blobs, tmp_path / "run", f"data.labels={table}")
    assert summary["label_check"]["trust"] == 0 and summary["top1"] == summary["labels_only_top1"]
    assert "keep only 0% of their vote" in capsys.readouterr().out


def test_one_label_a_class_cannot_be_checked_and_keeps_the_vote(blobs, tmp_path):
    check = run(blobs, tmp_path, "data.labels=3")["label_check"]
    assert (check["checked"], check["lead"], check["trust"]) == (0, None, 1)


def test_many_labels_are_sampled_and_leave_the_pivots_less_of_the_vote(blobs, default, tmp_path, monkeypatch):
    monkeypatch.setattr("pivotalign_scale.frozen.MOST_FOR_ANCHOR", 90)
    assert run(blobs, tmp_path, "data.labels=all", "train.steps=20")["label_check"]["checked"] == 90
    full = 0.5 * default.summary()["label_check"]["trust"]
    assert weights(default.path)["anchor.vote_share"].item() == pytest.approx(full, abs=0.01)
    assert weights(tmp_path)["anchor.vote_share"].item() <= 0.0501


def test_it_resumes_exactly_and_predicts_meanwhile(blobs, default, tmp_path):
    run(blobs, tmp_path, stop_after=70)
    assert pa.load(tmp_path).evaluate().top1 > default.summary()["labels_only_top1"]
    run(blobs, tmp_path)
    assert_same_run(tmp_path, default.path)


def test_a_next_round_takes_no_heads_from_a_run_whose_axes_differ(blobs, default, tmp_path):
    run(blobs, tmp_path / "afresh", "data.labels=30")
    run(blobs, tmp_path / "next", "data.labels=30", f"model.init_from={default.path}")
    torch.testing.assert_close(weights(tmp_path / "next"), weights(tmp_path / "afresh"), atol=0, rtol=0)


def test_the_pivot_loss_is_the_squared_distance_from_each_images_share(blobs):
    trainer = trainer_for(settings(blobs, "unused"), recipe="frozen")
    for step, batch in enumerate(trainer.loader.batches(range(5))):
        sums = trainer.step.backend.model.pivots.detach().clone()
        result = trainer.step(step, batch)
    shares, rows = (result.targets.per_image[name] for name in ("assignments", "rows"))
    literal = (sums - shares[..., None] * rows[:, None, None]).square().sum((1, 2, 3)).mean() / 2
    assert sums.abs().max() > 0.01 and metrics_of(result)["loss_p"].item() == pytest.approx(literal.item(), rel=1e-5)


def test_it_is_refused_without_an_anchor_and_auto_then_takes_pivotalign(blobs):
    with pytest.raises(pa.UserError, match=r"needs model\.freeze=true and model\.anchor=true"):
        run(blobs, "unused", "method.name=anchored", "model.anchor=false")
    config = Setup(load_config("frozen", settings(blobs, "unused", "model.anchor=false")), Ranks()).config
    assert (config.method.name, config.model.pivot_vote) == ("pivotalign", 0)


@pytest.mark.parametrize(
    ("backbone", "layers"),
    [("vit_tiny_patch16_224", [2, 5, 8, 11]), ("resnet18", [1, 2, 3, 4]), ("small_cnn", [])],
)
def test_auto_spreads_the_layers_over_a_backbone_that_can_give_them(blobs, backbone, layers):
    given = settings(blobs, "unused", f"model={{backbone: {backbone}, pretrained: true}}", "views.size=32")
    assert Setup(load_config("frozen", given), Ranks()).config.model.layers == layers


def test_the_centres_window_sums_to_one_and_favours_the_middle():
    window = _centre_mean(torch.eye(35).view(1, 35, 5, 7)).view(5, 7)
    assert window.sum().item() == pytest.approx(1) and window[2, 3] > 100 * window[0, 0]
    torch.testing.assert_close(window, window.flip(0, 1))


def labelled_rows(seed, count=24, width=10, classes=4):
    generator = torch.Generator().manual_seed(seed)
    return normalize(torch.randn(count, width, generator=generator)), torch.arange(count) % classes


@pytest.mark.parametrize("seed", range(3))
def test_the_anchor_and_the_vote_are_ridge_regressions(seed):
    (rows, labels), (pool, guesses) = labelled_rows(seed), labelled_rows(seed + 10, 200)
    (anchor := Anchor(10, 4, 0.5)).fit(rows, labels, pool)

    def ridge(inputs, wanted, penalty):
        return torch.from_numpy(
            Ridge(penalty, fit_intercept=False).fit(with_mass(inputs), wanted).predict(with_mass(pool))
        ).float()

    expected = ridge(rows, one_hot(labels) - 0.25, LABEL_RIDGE)
    torch.testing.assert_close(anchor(pool) / anchor.scale, expected, atol=1e-4, rtol=0)
    sums = (one_hot(guesses).float().T @ with_mass(pool) / 200)[:, None] * torch.tensor([[0.3], [0.7]])
    expected = ridge(pool, one_hot(guesses).float(), POOL_RIDGE * 200 / 4)
    torch.testing.assert_close(anchor.vote(pool, sums) / anchor.scale / VOTE_SHARPNESS, expected, atol=1e-4, rtol=0)

    without_first = sums.clone()
    without_first[guesses[0], 0] -= with_mass(pool[:1])[0] / 200
    own = (anchor.vote(pool[:1], sums) - anchor.vote(pool[:1], without_first))[:, guesses[0]]
    torch.testing.assert_close(anchor.own_vote(pool[:1], 200), own, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_leaving_a_label_out_equals_fitting_without_it(seed):
    rows, labels = labelled_rows(seed)
    (anchor := Anchor(10, 4, 0.5)).fit(rows, labels, rows)
    for image, logits in enumerate(anchor.left_out(rows, labels, torch.arange(len(rows)))):
        others = torch.arange(len(rows)) != image
        (without := Anchor(10, 4, 0.5)).fit(rows[others], labels[others], rows)
        torch.testing.assert_close(logits, without(rows[image]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("telling", range(3))
def test_the_layer_that_tells_the_classes_apart_gets_the_weight(telling):
    parts, labels = [labelled_rows(seed, 40, 32)[0] for seed in range(3)], torch.arange(40) % 4
    assert part_weights(tuple(parts), labels).max() < 0.7
    parts[telling] = normalize(parts[telling] + one_hot(labels, 32))
    assert part_weights(tuple(parts), labels)[telling] > 0.8


@pytest.mark.parametrize("pool", [torch.ones(30, 12), torch.arange(36.0).view(3, 12)], ids=["identical", "tiny"])
def test_a_pool_with_few_directions_gives_a_finite_map(pool):
    weight, bias = reduction(pool.clone(), pool[:2], torch.arange(2), [4, 8], 12)
    assert weight.shape == (12, 12) and (pool @ weight.T + bias).isfinite().all()


@pytest.mark.parametrize(("classes", "each", "kept"), [(3, 5, 3), (10, 500, 10), (1000, 10, 100)])
def test_the_layers_are_weighed_on_several_labels_of_each_class_taken(classes, each, kept):
    labels = np.random.default_rng(0).permutation(np.arange(classes * each) % classes)
    counts = np.unique(labels[enough_labels(labels)], return_counts=True)[1]
    assert counts.tolist() == [min(each, MOST_LABELS // kept)] * kept


def test_the_tempered_prior_opposes_only_small_differences_between_many_classes():
    for uneven in torch.tensor([0.34, 0.33, 0.33]), normalize(0.7 ** torch.arange(10), p=1, dim=0):
        torch.testing.assert_close(_tempered(uneven), normalize(uneven.sqrt(), p=1, dim=0))
    even = normalize(torch.linspace(1, 1.1, 10), p=1, dim=0)
    torch.testing.assert_close(_tempered(even), normalize(1 / even, p=1, dim=0))
    assert _tempered(torch.tensor([0.7, 0.3])).tolist() == pytest.approx([0.7, 0.3])
    assert _tempered(torch.full((10,), 0.1)).tolist() == pytest.approx([0.1] * 10)
