"""A frozen backbone's features, computed once and kept on disk by data, weights and views."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from pivotalign_scale.config import Config
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.loading.canvas import Decoder, check_corrupt
from pivotalign_scale.loading.centre_crops import batch_size_for, centre_crops
from pivotalign_scale.loading.order import VIEWS, generator
from pivotalign_scale.network import Network
from pivotalign_scale.run_folder import write_atomically
from pivotalign_scale.shards import Dataset, Split
from pivotalign_scale.terminal import progress
from pivotalign_scale.views import Views

# Raise it when the views or the preprocessing change, so that old features are not used.
CACHE_VERSION = 1
IMAGES_PER_FILE = 1024


class FeatureCache:
    """The views are drawn without the run's seed, so all seeds and label choices share one cache."""

    def __init__(self, config: Config, dataset: Dataset, network: Network, ranks: Ranks) -> None:
        self.config, self.dataset, self.ranks = config, dataset, ranks
        self.network = network.eval().to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.folder = Path(config.data.cache_dir).expanduser() / "features" / cache_key(config, dataset, network)

    def pool(self) -> Tensor:
        """[images, 2 V, F]: V weak views, of which the first is the centre crop, then V strong ones."""
        return self._cached("pool", self.dataset.pool, self._pool_views)

    def evaluation(self, split: Split) -> Tensor:
        """[images, F]"""
        return self._cached("evaluation", split, lambda ids: self._centres(split, ids))

    def files(self, name: str, count: int) -> dict[Path, range]:
        starts = range(0, count, IMAGES_PER_FILE)
        return {
            self.folder / f"{name}-{at:09}.safetensors": range(at, min(at + IMAGES_PER_FILE, count)) for at in starts
        }

    def _cached(self, name: str, split: Split, compute: Callable[[range], Tensor]) -> Tensor:
        """The rows of an image that does not decode are NaN."""
        files = self.files(name, len(split))
        # The ranks share the work. Where their caches are on different disks, each then computes what it lacks.
        for paths in (list(files)[self.ranks.share(len(files))], list(files)):
            missing = [path for path in paths if not path.exists()]
            total = sum(len(files[path]) for path in missing)
            with self.ranks.together(), progress(f"Features ({name})", total, show=self.ranks.is_main) as advance:
                for path in missing:
                    write_atomically(path, save({"features": compute(files[path])}))
                    advance(len(files[path]))
        features = torch.cat([load_file(path)["features"] for path in files])
        check_corrupt(np.flatnonzero(unreadable(features)).tolist(), len(split), self.config.data.max_corrupt, split)
        return features

    @torch.no_grad()
    def _centres(self, split: Split, ids: range) -> Tensor:
        features = torch.full((len(ids), self.network.feature_count), torch.nan)
        for crops in centre_crops(split.read, ids, self.network.spec.preprocessing, self.ranks):
            if crops.keys:
                rows = torch.tensor(crops.keys) - ids.start
                features[rows] = self.network.features(crops.images.to(self.ranks.device)).float().cpu()
        return features

    @torch.no_grad()
    def _pool_views(self, ids: range) -> Tensor:
        device, size, count = self.ranks.device, int(self.config.views.size), self.config.model.frozen_views
        views = Views(self.config.views, device)
        makers = [views.weak] * (count - 1) + [views.strong] * count
        draws = generator(0, VIEWS, ids.start).random((len(makers), len(ids), views.draws), np.float32)
        decoder = Decoder(self.dataset, np.array(ids), size, scattered=False)
        parts = []
        for rows in torch.arange(len(ids)).split(batch_size_for(size, device)):
            images, sizes = (part.to(device) for part in decoder(rows.numpy())[:2])
            made = (make(images, sizes, own[rows]) for make, own in zip(makers, torch.from_numpy(draws), strict=True))
            parts.append(torch.stack([self.network.features(view).float().cpu() for view in made], dim=1))
        return torch.cat([self._centres(self.dataset.pool, ids)[:, None], torch.cat(parts)], dim=1).bfloat16()


def cache_key(config: Config, dataset: Dataset, network: Network) -> str:
    settings = [CACHE_VERSION, dataset.fingerprint, config.views.model_dump(), config.model.frozen_views]
    # The fingerprint already covers the stored size.
    spec = network.spec.model_dump(
        include={"backbone", "options", "preprocessing"}, exclude={"preprocessing": {"stored_size"}}
    )
    key = hashlib.sha256(json.dumps([*settings, spec, config.train.precision], sort_keys=True).encode())
    for weights in network.backbone.state_dict().values():
        key.update(weights.cpu().contiguous().numpy())
    return key.hexdigest()[:32]


def unreadable(features: Tensor) -> Tensor:
    return features.flatten(1)[:, 0].isnan()
