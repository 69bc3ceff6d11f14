"""Frozen features are extracted once. The tests count the images that reach the backbone."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import pivotalign_scale as pa
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.frozen import fitting, store
from pivotalign_scale.frozen.store import MISSING, FeatureStore
from pivotalign_scale.models import Encoder
from pivotalign_scale.runs import RunFolder
from tests.prepared import prepared
from tests.runs import assert_same_run, train, weights

POOL, SCORED, VIEWS = 100, 6, 4
CHANCE = 0.0


def add_images(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        pixels = np.random.default_rng(number).integers(256, size=(40, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def prepare():
    prepared("source", "set", shard_images=30, size=32)


def frozen(name, *more, stop_after=None):
    settings = [
        "data={root: set, cache_dir: cache}",
        "model={backbone: vit_tiny_patch16_224, options: {depth: 2, embed_dim: 24}, pretrained: vit.safetensors}",
        "train={steps: 4, batch_size: 4, unlabelled_ratio: 8, precision: fp32, trackers: []}",
    ]
    settings += ["views.size=32", "method.name=pivotalign", f"run_dir={name}"]  # A method that has random views.
    return train([*settings, *more], stop_after, recipe="frozen")


@pytest.fixture
def extracted(tmp_path, monkeypatch):
    """After a first run. It returns how many images have reached the backbone since the last call."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "STEPS", 2)
    monkeypatch.setattr(store, "IMAGES_PER_PART", 40)
    places = {"train/a": range(3), "train/b": range(3, 6), "unlabelled": range(6, POOL)}
    for place, numbers in (places | {"val/a": range(500, 503), "val/b": range(503, 506)}).items():
        add_images(Path("source", place), numbers)
    prepare()
    save_file(timm.create_model("vit_tiny_patch16_224", depth=2, embed_dim=24).state_dict(), "vit.safetensors")
    frozen("first")
    assert (
        fitting.POSITIONS in pa.load("first").network.state_dict()
        and len(list(Path().glob("cache/*/*/positions*"))) == 1
    )
    counts, as_usual = [], Encoder.forward

    def forward(self, images):
        counts.append(len(images) * bool(images.any()))  # Not the trial of a network that is being built.
        return as_usual(self, images)

    monkeypatch.setattr(Encoder, "forward", forward)
    return lambda: sum(counts.pop() for _ in range(len(counts)))


def test_one_percent_more_images_extract_only_those_and_an_empty_cache_gives_the_same_run(extracted):
    add_images(Path("source/unlabelled"), [POOL])
    prepare()
    frozen("grown")
    assert extracted() == VIEWS
    frozen("cold", "data.cache_dir=empty")
    assert extracted() > VIEWS * POOL
    assert_same_run("cold", "grown", tolerance=1e-4)


def test_other_labels_seeds_methods_and_a_next_round_extract_nothing(extracted):
    for number in 10, 50, 90:
        Path(f"source/unlabelled/{number}.png").rename(f"source/train/a/renamed-{number}.png")
    prepare()
    assert frozen("relabelled")["labelled_images"] == 9
    frozen("other", "seed=1", "method.name=comatch", "data.holdout=0.3")
    frozen("next", "model.init_from=first")
    assert extracted() == 0


def test_the_default_takes_each_image_once_and_another_method_adds_only_its_views(extracted):
    add_images(Path("source/unlabelled"), [1000, 1001])
    prepare()
    frozen("default", "method.name=auto")
    assert extracted() == 2
    frozen("with_views")
    assert extracted() == 2 * (VIEWS - 1)


def test_a_pool_that_is_too_large_to_hold_gives_the_same_run(extracted, monkeypatch):
    monkeypatch.setattr("pivotalign_scale.frozen.MOST_BYTES_HELD", 0)
    frozen("mapped")
    assert_same_run("mapped", "first", tolerance=1e-5)


def test_other_views_extract_only_the_views(extracted):
    frozen("turned", "views.quarter_turns=true")
    assert extracted() == (VIEWS - 1) * POOL


def test_a_view_that_changed_under_its_name_is_not_taken_from_the_store(extracted):
    counts = []
    for number, shift in enumerate([1, 1, 2]):
        config = pa.load_config("first/config.yaml", {"run_dir": f"own-{number}"})
        pa.train(config, {"views.custom": lambda images, _, shift=shift: images.roll(shift, 2)})
        counts.append(extracted())
    assert counts == [(VIEWS - 1) * POOL, 0, (VIEWS - 1) * POOL]


def test_nor_is_one_whose_small_chance_changed_outside_its_code(extracted, monkeypatch):
    for chance in 0.0, 0.02:
        monkeypatch.setitem(globals(), "CHANCE", chance)
        frozen(f"own-{chance}", "views.custom=tests.test_feature_store:rarely_inverted")
        assert extracted() == (VIEWS - 1) * POOL


def rarely_inverted(images, draws):
    return torch.where((draws[:, 0] < CHANCE).view(-1, 1, 1, 1), 255 - images, images)


def test_predictions_for_pool_images_come_from_the_store_and_are_the_same(extracted):
    add_images(Path("source/unlabelled"), [900, 901])
    stored = [pa.load("first").probabilities(images) for images in ("source", "set")]
    assert extracted() == 2
    shutil.rmtree("cache")
    computed = [pa.load("first").probabilities(images) for images in ("source", "set")]
    assert extracted() == 2 * (POOL + SCORED) + 2
    for (paths, shares), (expected_paths, expected) in zip(stored, computed, strict=True):
        assert paths == expected_paths and shares == pytest.approx(expected, abs=1e-5)


def test_a_part_that_is_cut_short_is_made_again(extracted):
    part = max(Path().glob("cache/*/*/views-*/*"), key=lambda path: path.stat().st_size)
    part.write_bytes(part.read_bytes()[:-10])
    frozen("again")
    assert extracted() == (VIEWS - 1) * 40
    assert_same_run("again", "first", tolerance=1e-4)


def test_a_run_goes_on_from_what_it_fitted_without_its_starting_weights(extracted, monkeypatch):
    start = "model.init_from=first"
    frozen("whole", start)
    frozen("resumed", start, stop_after=2)
    frozen("from_file", stop_after=2)
    fitted, expected = Path("resumed/fitted.safetensors").stat(), weights("first")
    expected = {name: one.clone() for name, one in expected.items()}
    shutil.rmtree("first")
    Path("vit.safetensors").unlink()
    monkeypatch.setattr("pivotalign_scale.frozen.neighbour_whitening", None)
    assert len(pa.load("resumed").predict("set")) == POOL + SCORED
    frozen("resumed", start), frozen("from_file"), frozen("longer", start, "train={continue_from: whole, steps: 6}")
    assert_same_run("resumed", "whole")
    torch.testing.assert_close(weights("from_file"), expected, atol=0, rtol=0)
    now = Path("resumed/fitted.safetensors").stat()
    assert (now.st_ino, now.st_mtime_ns) == (fitted.st_ino, fitted.st_mtime_ns) and extracted() == 0
    assert not RunFolder("resumed").fixed.exists()


def test_several_layers_and_backbones_are_stored_apart_and_exported(extracted, monkeypatch):
    as_usual = timm.create_model
    with monkeypatch.context() as patch:  # There is no network to fetch the second one's weights from.
        patch.setattr(
            timm, "create_model", lambda name, pretrained, **rest: as_usual(name, "vit" in name and pretrained, **rest)
        )
        top1 = frozen("wide", "model={layers: [0], more_backbones: [test_resnet]}")["top1"]
    model, plain = pa.load("wide"), torch.from_numpy(pa.load("first").embed("set", features=True)[1])
    features = torch.from_numpy(model.embed("set", features=True)[1])
    assert features.shape[1] == 24 + 2 * 24 + 96 and not features[:, :24].allclose(features[:, 24:48], atol=0.1)
    torch.testing.assert_close(features[:, :24], plain[:, :24], atol=1e-4, rtol=0)
    assert model.evaluate().top1 == top1 and pa.export("wide", "exported") < 1e-3
    with pytest.raises(pa.UserError, match=r"model\.layers=\[7\]"):
        frozen("bad", "model.layers=[7]")


def fill(folder, keys, ranks=None, seen=None, width=2):
    """An image's features are its key, and every seventh cannot be read."""

    def extract(batches):
        for ids in batches:
            (seen if seen is not None else []).extend(ids.tolist())
            ids = ids[keys[ids] % 7 > 0]
            yield ids, torch.from_numpy(keys[ids].astype(np.float32))[:, None].repeat(1, width)

    held = FeatureStore(folder)
    return held, held.fill(keys, extract, 16, ranks or Ranks(), "Features")


@pytest.mark.parametrize("seed", range(5))
def test_any_keys_read_back_in_any_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(store, "IMAGES_PER_PART", 25)
    random, known = np.random.default_rng(seed), set()
    for _ in range(4):
        keys, seen = random.integers(300, size=120).astype(np.uint64), []
        held, rows = fill(tmp_path, keys, seen=seen)
        assert seen == [place for place, key in enumerate(keys) if key not in known]
        assert ((rows == MISSING) == (keys % 7 == 0)).all()
        assert held.read(rows[rows != MISSING])[:, 0].tolist() == keys[keys % 7 > 0].tolist()
        known |= set(keys[keys % 7 > 0])


def test_rows_are_mapped_not_held(tmp_path):
    keys = np.arange(1, 8 * 4096, 7, dtype=np.uint64)
    fill(tmp_path, keys, width=4096)
    before, held = psutil.Process().memory_info(), FeatureStore(tmp_path)
    rows = held.find(keys)
    shutil.rmtree(tmp_path)
    assert sum(held.read(part).nbytes for part in np.array_split(rows, 200)) > 7e7
    after = psutil.Process().memory_info()
    assert after.shared - before.shared > 6e7 and (after.rss - after.shared) - (before.rss - before.shared) < 1e7


def test_a_part_that_is_deleted_while_the_store_is_open_is_missing(tmp_path):
    fill(tmp_path, keys := np.arange(1, 7, dtype=np.uint64))
    held = FeatureStore(tmp_path)
    shutil.rmtree(tmp_path)
    assert (held.find(keys) == MISSING).all()


def test_further_backbones_get_timms_weights_beside_ones_own(extracted, monkeypatch):
    asked, as_usual = [], timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **rest: asked.append(pretrained) or as_usual(name, **rest)
    )
    own = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    frozen("own", {"model": {"backbone": own, "pretrained": False, "more_backbones": ["test_resnet"]}})
    assert asked == [True]


def test_each_image_is_extracted_by_one_rank_and_reaches_every_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "IMAGES_PER_PART", 20)
    keys, offered, barrier = np.arange(1, 1400, 7, dtype=np.uint64), [None] * 3, threading.Barrier(3, timeout=60)

    def collect(self, value):  # Threads stand in for the ranks.
        offered[self.rank] = value
        barrier.wait()
        values = list(offered)
        barrier.wait()
        return values

    monkeypatch.setattr(Ranks, "collect", collect)
    for nodes, expected in ("aab", [80, 60, 60]), ("cbd", [0, 0, 0]):
        seen, ranks = [[], [], []], [Ranks(rank, 3) for rank in range(3)]
        with ThreadPoolExecutor(3) as threads:
            results = list(threads.map(fill, [tmp_path / node for node in nodes], [keys] * 3, ranks, seen))
        assert list(map(len, seen)) == expected
        assert all(held.read(rows)[:, 0].tolist() == keys.tolist() for held, rows in results)
