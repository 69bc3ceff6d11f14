"""Training on a frozen encoder: its stored features take the place of images."""

import math
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pivotalign_scale.config import Config
from pivotalign_scale.data.loader import Batch, Loader
from pivotalign_scale.data.sampler import Sampler
from pivotalign_scale.data.shards import Dataset
from pivotalign_scale.data.workers import Workers
from pivotalign_scale.frozen.extraction import Features
from pivotalign_scale.frozen.fitting import neighbour_whitening
from pivotalign_scale.frozen.reduction import enough_labels, reduction
from pivotalign_scale.frozen.store import MISSING
from pivotalign_scale.models import Heads, Tensors
from pivotalign_scale.models.spec import NetworkSpec

LEAST_SAMPLE, SAMPLE_PER_CLASS, MOST_SAMPLE = 10_000, 50, 50_000
MOST_FOR_AXES, MOST_FOR_ANCHOR = 5000, 50_000
IMAGES_PER_CHUNK = 2048
MOST_BYTES_HELD = 2**28


def cached_views(config: Config, view_names: tuple[str, ...]) -> int:
    """Weak and strong views an image. On anchored features they do not help a method that can do without."""
    is_needed = not config.model.anchor or any(name.endswith("strong") for name in view_names)
    return config.model.frozen_views if is_needed else 0


class FeatureLoader(Loader):
    """Batches of features, in the order in which images would come. It first extracts those that are not stored."""

    def __init__(
        self,
        features: Features,
        dataset: Dataset,
        sampler: Sampler,
        labels: np.ndarray,
        view_names: tuple[str, ...],
        workers: Workers,
    ) -> None:
        super().__init__(sampler, labels, view_names, workers.device)
        self.features, self.encoder = features, features.encoder
        features.extract_centres(dataset.pool, workers)
        self._centre_rows = features.rows_of(dataset.pool)
        self._is_bad, self._kept = self._centre_rows == MISSING, cached_views(features.config, view_names)
        if self._kept:
            self._views, self._view_rows = features.extract_views(dataset, workers)
            self._is_bad |= self._view_rows == MISSING
        self.corrupt = set(np.flatnonzero(self._is_bad).tolist())
        self._substitutes = [_next_good(self._is_bad[ids]) for ids in (sampler.labelled_ids, sampler.unlabelled_ids)]

    def batches(self, steps: range) -> Generator[Batch]:
        sampler, kept, held = self.sampler, self._kept, self._whole_pool()
        for step in steps:
            labelled = self._substitutes[0][sampler.labelled(step)]
            unlabelled = self._substitutes[1][sampler.unlabelled(step)]
            _, *ids = labels_and_ids = self.labels_and_ids(labelled, unlabelled)
            images = [ids[name != "labelled"].numpy() for name in self.view_names]
            views = [
                (sampler.draws(step, name, 1)[:, 0] * kept).astype(int) + kept * name.endswith("strong")
                for name in self.view_names
            ]
            rows, source = np.concatenate(images), held
            if source is None:
                distinct, rows = np.unique(rows, return_inverse=True)
                source = self._read(distinct)
            places = torch.from_numpy(source.shape[1] * rows + np.concatenate(views))
            chosen = source.flatten(0, 1).index_select(0, places)
            chosen, labels_and_ids = self.upload((chosen, labels_and_ids))
            parts = (self._whitened(chosen) if held is None else chosen).float().split(list(map(len, images)))
            yield Batch(dict(zip(self.view_names, parts, strict=True)), *labels_and_ids)

    @torch.no_grad()
    def fit(self, heads: Heads) -> Tensors:
        """Fit the encoder's linear map and the heads' fixed parts. Returns the encoder's new weights."""
        ranks, classes, whitening = self.features.ranks, len(heads.spec.classes), self.encoder.whitening
        readable = self.sampler.unlabelled_ids[~self._is_bad[self.sampler.unlabelled_ids]]
        count = min(len(readable), MOST_SAMPLE, max(LEAST_SAMPLE, SAMPLE_PER_CLASS * classes))
        sample = readable[np.arange(count) * len(readable) // count]
        if whitening is not None:
            whitening.load_state_dict(ranks.collect(self._fit_map(sample, heads.spec) if ranks.is_main else {})[0])
        features = self._mapped(sample)
        if heads.anchor is not None:
            features = normalize(features)
            heads.anchor.fit(*self.labelled_directions(), features)
            heads.anchor.lessen_vote_for(len(self.labels) / classes)
            heads.anchor.load_state_dict(ranks.collect(heads.anchor.state_dict())[0])
        assert heads.neck is not None
        heads.neck.standardise_for(features)
        fitted = {} if whitening is None else whitening.state_dict(prefix="whitening.")
        return {name: weights.cpu() for name, weights in fitted.items()}

    def labelled_directions(self) -> tuple[Tensor, Tensor]:
        """The readable labelled images as an anchor gets them, and their classes."""
        ids, labels = self._readable_labels()
        if len(ids) > MOST_FOR_ANCHOR:  # The classifier still learns from them all.
            ids, labels = ids[chosen := enough_labels(labels, MOST_FOR_ANCHOR)], labels[chosen]
        return normalize(self._mapped(ids)), torch.from_numpy(labels)

    def _readable_labels(self) -> tuple[np.ndarray, np.ndarray]:
        is_good = ~self._is_bad[self.sampler.labelled_ids]
        return self.sampler.labelled_ids[is_good], self.labels[is_good].astype(np.int64)

    def _fit_map(self, sample: np.ndarray, spec: NetworkSpec) -> Tensors:
        if not spec.axes:
            views = torch.cat([self._read(ids) for ids in _chunks(sample)])
            return {"weight": neighbour_whitening(views, len(spec.classes)).T}
        ids, labels = self._readable_labels()
        chosen, encoder = enough_labels(labels), self.encoder
        # Axes need fewer images than class by class statistics do, and these rows are wide.
        sample = sample[np.linspace(0, len(sample) - 1, min(len(sample), MOST_FOR_AXES)).astype(int)]
        pool, labelled = (self.features.centres.read(self._centre_rows[own]) for own in (sample, ids[chosen]))
        weight, bias = reduction(
            pool, labelled, torch.from_numpy(labels[chosen]), encoder.part_widths, encoder.whitened_width
        )
        return {"weight": weight, "bias": bias}

    def _mapped(self, ids: np.ndarray) -> Tensor:
        """Evaluation's view, as the heads get it, on the host."""
        parts = (self._whitened(self._read(own)[:, 0].to(self.upload.device)) for own in _chunks(ids))
        return torch.cat([part.float().cpu() for part in parts])

    def _whole_pool(self) -> Tensor | None:
        """Whitened, if it is small. Reading and whitening each batch anew takes a fifth of a step or more."""
        shape = len(self._is_bad), max(1, 2 * self._kept), self.encoder.whitened_width
        if math.prod(shape) * torch.bfloat16.itemsize > MOST_BYTES_HELD:
            return None
        held, good = torch.empty(shape, dtype=torch.bfloat16), _next_good(self._is_bad)
        for start in range(0, len(held), IMAGES_PER_CHUNK):
            chunk = slice(start, start + IMAGES_PER_CHUNK)
            held[chunk] = self._whitened(self._read(good[chunk]).to(self.upload.device))
        return held

    def _read(self, ids: np.ndarray) -> Tensor:
        """[images, views, F]: evaluation's view, and if any are cached, the other weak ones and then the strong."""
        centres = self.features.centres.read(self._centre_rows[ids]).bfloat16()[:, None]
        return torch.cat([centres, self._views.read(self._view_rows[ids])], dim=1) if self._kept else centres

    def _whitened(self, features: Tensor) -> Tensor:
        return self.encoder.whiten(features).bfloat16()  # No more digits than are stored.


def _chunks(ids: np.ndarray) -> list[np.ndarray]:
    return np.array_split(ids, 1 + len(ids) // IMAGES_PER_CHUNK)


def _next_good(bad: np.ndarray) -> np.ndarray:
    good = np.flatnonzero(~bad)
    return good[np.searchsorted(good, np.arange(len(bad))) % len(good)]
