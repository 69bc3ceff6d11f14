"""A frozen encoder's features of images, extracted once and stored by the images' content."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pivotalign_scale.config import Resolved
from pivotalign_scale.config.imports import IMPORT_PATH, find, fingerprint, without_weights
from pivotalign_scale.data.crops import IMAGES_AHEAD, batch_size_for, centre_crops, locator
from pivotalign_scale.data.decoding import Decoder, check_corrupt
from pivotalign_scale.data.loader import seed_from, views_for
from pivotalign_scale.data.sampler import VIEWS, generator
from pivotalign_scale.data.shards import Dataset, Split
from pivotalign_scale.data.shards.identity import digest
from pivotalign_scale.data.shards.read_ahead import Stored, read_ahead
from pivotalign_scale.data.workers import Workers
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.frozen.store import MISSING, FeatureStore
from pivotalign_scale.models import Encoder

# Raise it when the views or the preprocessing change, so that old features are not used.
STORE_VERSION = 2
IMAGES_PER_STREAM = 1024
TRIALS_OF_A_VIEW = 32
# Unlike remote shards, features are small and slow to make, so by default they outlast a job and serve every node.
USUAL_CACHE_DIR = "~/.cache/pivotalign"


class Features:
    """`centres` holds images as evaluation sees them, in fp32, so that a prediction is the same with or without it."""

    def __init__(self, config: Resolved, encoder: Encoder, ranks: Ranks) -> None:
        self.config, self.encoder, self.ranks = config, encoder, ranks
        self.folder = folder_for(config, encoder)
        self.centres = FeatureStore(self.folder / "centres")
        self._batch_size = batch_size_for(config.views.size, ranks.device)
        self._rows: dict[Split, np.ndarray] = {}

    def rows_of(self, split: Split) -> np.ndarray:
        """In `centres`."""
        if split not in self._rows:
            self._rows[split] = self.centres.find(content_keys(split))
        return self._rows[split]

    def known_files(self, splits: list[Split]) -> np.ndarray | None:
        """The source files of those of their images that are in `centres`, as a `Cropper` takes them."""
        pairs = [np.stack([split.keys()[:, 0], self.rows_of(split).astype(np.uint64)]) for split in splits]
        known = np.hstack([np.empty((2, 0), np.uint64), *pairs])
        known = known[:, (known[0] != 0) & (known[1] < len(self.centres))]
        return np.ascontiguousarray(known[:, known[0].argsort()]) if known.size else None

    def extract_centres(self, split: Split, workers: Workers) -> None:
        """An image that does not decode gets no row."""
        extract = partial(self._centres, split, workers)
        rows = self.centres.fill(content_keys(split), extract, self._batch_size, self.ranks, "Features")
        self._rows.clear()
        check_corrupt(np.flatnonzero(rows == MISSING).tolist(), len(split), self.config.data.max_corrupt, split)

    def extract_views(self, dataset: Dataset, workers: Workers) -> tuple[FeatureStore, np.ndarray]:
        """A store of [2 V - 1, F] an image, V - 1 weak views and then V strong ones, and each pool image's row.

        They are drawn without the run's seed, and from where an image first entered the set, so all seeds, all label
        choices and the set as it grows share them.
        """
        pool, views, count = dataset.pool, views_for(self.config, self.ranks.device), self.config.model.frozen_views
        arrivals = pool.arrivals()

        def make(images: np.ndarray, sizes: np.ndarray, draws: np.ndarray) -> Iterator[Tensor]:
            canvases = torch.from_numpy(images).to(self.ranks.device), torch.from_numpy(sizes).to(self.ranks.device)
            yield from (views.weak(*canvases, torch.from_numpy(own)) for own in draws[: count - 1])
            yield from (
                views.strong(*canvases, torch.from_numpy(own), seed=seed_from(own)) for own in draws[count - 1 :]
            )

        @lru_cache(maxsize=2)
        def stream(start: int, size: int) -> np.ndarray:
            shape = 2 * count - 1, min(IMAGES_PER_STREAM, size - start), views.draws
            return generator(0, VIEWS, start).random(shape, np.float32)

        def draws(place: int, size: int) -> np.ndarray:
            return stream(place - place % IMAGES_PER_STREAM, size)[:, place % IMAGES_PER_STREAM]

        @torch.no_grad()
        def extract(batches: list[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
            wanted = ([Stored(pool, image) for image in ids.tolist()] for ids in batches)
            jobs = zip(batches, read_ahead(wanted, IMAGES_AHEAD // self._batch_size, workers.patience_s), strict=True)
            decoder = Decoder(dataset, np.arange(len(pool)), self.config.views)
            with closing(workers.map(decoder.of_images, jobs, lambda canvases: canvases)) as decoded:
                for ids, (images, sizes, places, _) in zip(batches, decoded, strict=True):
                    made = make(images, sizes, np.stack([draws(*own) for own in arrivals[ids].tolist()], axis=1))
                    features = torch.stack([self.encoder(view).bfloat16() for view in made], dim=1).cpu()
                    yield ids[places == ids], features[places == ids]

        settings: list[Any] = [self.config.views.model_dump(), count]
        if name := self.config.views.custom:
            # Its code can change under its name, and so can what that calls, which shows only in what it makes.
            settings.append(fingerprint(find("views.custom", name)))
            images = _trial_images(size := self.config.views.size, dataset.channels)
            sizes, shape = np.full((len(images), 2), size), (2 * count - 1, len(images), views.draws)
            for trial in range(TRIALS_OF_A_VIEW):
                settings.append(_hash(list(make(images, sizes, generator(0, VIEWS, trial).random(shape, np.float32)))))
        store = FeatureStore(self.folder / f"views-{_hash(settings)}")
        keys = _mixed(content_keys(pool), *arrivals.T)
        return store, store.fill(keys, extract, self._batch_size, self.ranks, "Features of views")

    @torch.no_grad()
    def _centres(
        self, split: Split, workers: Workers, batches: list[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        locate = locator(split, [image for ids in batches for image in ids.tolist()])
        for crops in centre_crops(locate, (ids.tolist() for ids in batches), self.encoder.spec.preprocessing, workers):
            features = self.encoder(crops.images.to(self.ranks.device)) if crops.keys else torch.empty(0)
            yield np.array(crops.keys), features.float().cpu()


@torch.no_grad()
def folder_for(config: Resolved, encoder: Encoder) -> Path:
    """Each choice of backbones, weights, layers and input has its own."""
    described: list[Any] = [STORE_VERSION, str(encoder.dtype)]
    for one in encoder, *encoder.others:
        # How a set stored an image is part of the image's key.
        unused = {"preprocessing": {"stored_size", "keeps_strips"}}
        spec = one.spec.model_dump(include={"options", "layers", "centre_pool", "preprocessing"}, exclude=unused)
        described += [without_weights(one.spec.backbone), spec, *one.backbone.state_dict().values()]
    if IMPORT_PATH.fullmatch(encoder.spec.backbone):  # A user's code can change under its name.
        image = torch.from_numpy(_trial_images(config.views.size, 3)[:1]).permute(0, 3, 1, 2)
        described.append(encoder(image.to(encoder.scale.device)).bfloat16())
    return Path(config.data.cache_dir or USUAL_CACHE_DIR).expanduser() / "features" / _hash(described)


def content_keys(split: Split) -> np.ndarray:
    _, pixels, stored = split.keys().T
    if not pixels.all():  # Format 1 has only a CRC, which millions of images would share now and then.
        pixels = np.where(pixels, pixels, _mixed(np.arange(len(split)), np.uint64(digest(stored.tobytes()))))
    return _mixed(pixels, stored)


def _mixed(*columns: Any) -> np.ndarray:
    """A 64-bit hash of each row, by SplitMix64's rounds."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys += column.astype(np.uint64)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys


def _trial_images(size: int, channels: int) -> np.ndarray:
    return generator(0, VIEWS).integers(256, size=(16, size, size, channels), dtype=np.uint8)


def _hash(parts: list[Any]) -> str:
    total = hashlib.sha256()
    for part in parts:
        is_tensor = isinstance(part, Tensor)
        total.update(part.cpu().flatten().view(torch.uint8).numpy() if is_tensor else json.dumps(part).encode())
    return total.hexdigest()[:32]
