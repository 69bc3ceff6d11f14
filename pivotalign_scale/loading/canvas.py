"""Decode pool images onto fixed square canvases, from which the device makes the views."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from pivotalign_scale.errors import UserError
from pivotalign_scale.shards import BadImage, Dataset, Split, decode

# Room for a 3:2 image whose short side is a little over the view's, as 256 is for 224.
CANVAS_TO_VIEW = 384 / 224
SUBSTITUTES_TRIED = 100


class Canvases(NamedTuple):
    images: Tensor
    """uint8 [n, side, side, channels], each image in the top left corner."""
    sizes: Tensor
    """[n, 2], height and width."""
    places: Tensor
    """Which image each one is: the one asked for, or the next one that decodes."""
    corrupt: list[int]
    """Pool indices that did not decode."""


class Decoder:
    """Decodes images by their place in `ids`, a list of pool indices."""

    def __init__(self, dataset: Dataset, ids: np.ndarray, view_size: int, *, scattered: bool) -> None:
        self.pool, self.ids, self.scattered = dataset.pool, ids, scattered
        side = min(dataset.max_side, max(64, math.ceil(CANVAS_TO_VIEW * view_size)))
        self.shape = (side, side, dataset.channels)
        self.remembered: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def gigabytes(self) -> float:
        return len(self.ids) * math.prod(self.shape) / 2**30

    def remember(self) -> None:
        """Keep each image once it is decoded. The memory is touched only as it fills."""
        count = len(self.ids)
        self.remembered = np.empty((count, *self.shape), np.uint8), np.empty((count, 2), np.int64), np.full(count, -1)

    def __call__(self, places: np.ndarray) -> Canvases:
        if self.remembered is None:
            return self._decode(places)
        images, sizes, actual = self.remembered
        new = np.unique(places[actual[places] < 0])
        corrupt: list[int] = []
        if len(new):
            fresh = self._decode(new)
            images[new], sizes[new], actual[new] = (part.numpy() for part in fresh[:3])
            corrupt = fresh.corrupt
        return Canvases._make([*(torch.from_numpy(part[places]) for part in self.remembered), corrupt])

    def _decode(self, places: np.ndarray) -> Canvases:
        images = _batch_memory((len(places), *self.shape))
        canvases, sizes, actual = images.numpy(), np.empty((len(places), 2), np.int64), places.copy()
        corrupt: list[int] = []
        for row, place in enumerate(places.tolist()):
            actual[row], pixels = self._first_that_decodes(place, corrupt)
            sizes[row] = height, width = pixels.shape[:2]
            canvases[row, :height, :width] = pixels
        return Canvases(images, torch.from_numpy(sizes), torch.from_numpy(actual), corrupt)

    def _first_that_decodes(self, wanted: int, corrupt: list[int]) -> tuple[int, np.ndarray]:
        """A substitute keeps the batch whole, so the ranks stay in step."""
        for offset in range(SUBSTITUTES_TRIED):
            place = (wanted + offset) % len(self.ids)
            index = int(self.ids[place])
            try:
                return place, decode(self.pool.read(index, self.scattered), self.shape[2], self.shape[0])
            except BadImage:
                corrupt.append(index)
        first = self.pool.names()[self.ids[wanted]]
        raise UserError(f"{SUBSTITUTES_TRIED} images in a row do not decode, from {first} on. Check the image field.")


def check_corrupt(corrupt: Collection[int], read: int, max_share: float, split: Split) -> None:
    if len(corrupt) > max_share * read:
        names = split.names()
        raise UserError(
            f"{len(corrupt):,} of {read:,} images do not decode, more than data.max_corrupt={max_share} allows. "
            f"Among them: {', '.join(names[index] for index in sorted(corrupt)[:5])}."
        )


def _batch_memory(shape: tuple[int, ...]) -> Tensor:
    """In a worker, decode straight into the memory that the rank will read, as torch's own collate does."""
    if get_worker_info() is None:
        return torch.empty(shape, dtype=torch.uint8)
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(math.prod(shape))).view(shape)
