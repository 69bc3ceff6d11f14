"""Images as evaluation sees them. Scoring, prediction and frozen features all come through here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pivotalign_scale.distributed import Ranks
from pivotalign_scale.loading.workers import in_workers
from pivotalign_scale.network import Preprocessing
from pivotalign_scale.shards import BadImage
from pivotalign_scale.shards.shrinking import open_as_stored

PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**23}


class Crops(NamedTuple):
    keys: list[Any]
    images: Tensor
    """uint8 [len(keys), channels, size, size]"""
    failures: list[tuple[Any, str]]
    """The keys that could not be read, each with the reason."""


def centre_crop(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [size, size, channels], from a clean L or RGB image."""
    side, size = min(image.size) * preprocessing.crop, preprocessing.size
    left, top = (image.width - side) / 2, (image.height - side) / 2
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    return np.atleast_3d(np.asarray(image.resize((size, size), resampling, box=(left, top, left + side, top + side))))


def batch_size_for(size: int, device: torch.device) -> int:
    """Small enough to stay in a processor's cache, large enough to fill a GPU."""
    return min(1024, max(8, PIXELS_PER_BATCH[device.type] // size**2))


def centre_crops(
    read: Callable[[Any], bytes], keys: Iterable[Any], preprocessing: Preprocessing, ranks: Ranks
) -> Iterator[Crops]:
    """Stream the images that `read` gives for `keys`, in order, in batches on the host."""
    remaining, count = iter(keys), batch_size_for(preprocessing.size, ranks.device)
    chunks = iter(lambda: list(islice(remaining, count)), [])
    return in_workers(_Cropper(read, preprocessing), chunks, ranks.decoding_workers(), ranks.device)


@dataclass
class _Cropper:
    read: Callable[[Any], bytes]
    preprocessing: Preprocessing

    def __call__(self, keys: list[Any]) -> Crops:
        size, channels = self.preprocessing.size, self.preprocessing.channels
        images = np.empty((len(keys), size, size, channels), np.uint8)
        kept: list[Any] = []
        failures = []
        for key in keys:
            try:
                image = open_as_stored(self.read(key), channels, self.preprocessing.stored_size)
                images[len(kept)] = centre_crop(image, self.preprocessing)
                kept.append(key)
            except (BadImage, OSError) as error:
                failures.append((key, str(error)))
        return Crops(kept, torch.from_numpy(images[: len(kept)]).permute(0, 3, 1, 2), failures)
