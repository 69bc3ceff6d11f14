"""From a config to a run that is ready to take steps: first its settings and data, then its network and loader."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pivotalign_scale import launcher
from pivotalign_scale.config import Config
from pivotalign_scale.config.imports import IMPORT_PATH
from pivotalign_scale.config.recipes import with_values
from pivotalign_scale.data.labels import LabelChoice, choose_labels
from pivotalign_scale.data.loader import ImageLoader, Loader
from pivotalign_scale.data.sampler import PoolOrder, Sampler
from pivotalign_scale.data.shards import Dataset, open_dataset
from pivotalign_scale.data.shards.identity import NO_KEYS
from pivotalign_scale.data.workers import Workers
from pivotalign_scale.distributed import DTYPES, Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.evaluation import Predictor, join
from pivotalign_scale.evaluation.scores import Evaluation, evaluation_set, score, unseen
from pivotalign_scale.frozen import FeatureLoader
from pivotalign_scale.frozen.extraction import Features
from pivotalign_scale.frozen.fallback import LabelCheck, check_on_labels
from pivotalign_scale.frozen.fitting import fit_positions
from pivotalign_scale.methods import find_method
from pivotalign_scale.methods.base import DataInfo
from pivotalign_scale.models import Heads, Network, Tensors, to_device
from pivotalign_scale.runs import RunFolder, RunRecord
from pivotalign_scale.runs.provenance import as_known, seen_keys, starting_run
from pivotalign_scale.runs.resuming import Description, restart_step, run_to_go_on_from, with_earlier_defaults
from pivotalign_scale.runs.weights import fitted_weights, fixed_weights, starting_network
from pivotalign_scale.training.footprint import check_memory
from pivotalign_scale.training.profiling import forward_flops, step_flops
from pivotalign_scale.training.settings import network_spec, resolve, without_effect
from pivotalign_scale.training.step import TrainStep


class Setup:
    """Quick to make: it loads no weights and reads no image, yet finds what is wrong with the settings or the data."""

    def __init__(self, given: Config, ranks: Ranks) -> None:
        self.ranks = ranks
        launcher.check_world_size(ranks.size)
        _check_batch_size(given.train.batch_size, ranks)
        with ranks.together():
            config = with_earlier_defaults(given)
            self.method = method = find_method(config)
            self.dataset, self.choice, self.notes = dataset, choice, _ = _open_data(config)
            self.evaluation, left_out = unseen(evaluation_set(dataset, choice.arrays()), choice.seen)
            self.spec = network_spec(config, method, choice.classes, dataset)
            model = config.model
            if model.freeze and not (model.pretrained or model.init_from or IMPORT_PATH.fullmatch(model.backbone)):
                raise UserError(
                    "model.freeze=true would freeze random weights. Set model.pretrained or model.init_from."
                )
            config = with_values(config, {"optimizer.restart_step": restart_step(config)}, Config)
        images = len(dataset.pool)
        self.data = DataInfo(len(choice.classes), images, images - len(choice.withheld_ids), choice.ids, choice.labels)
        self.config = resolve(config, method, self.data, self.spec, ranks)
        self.notes += without_effect(given, self.config, method, self.spec)
        if left_out:
            self.notes.append(
                f"The score leaves out {left_out:,} images, as the model learns their labels from copies."
            )
        record = RunRecord(
            network=self.spec.model_dump(),
            data_fingerprint=dataset.fingerprint,
            labels_hash=choice.digest,
            started_in=str(Path.cwd()),
        )
        self.description = Description(self.config, method.Settings, record, choice.arrays())

    def sampler(self) -> Sampler:
        pool, train = self.dataset.pool, self.config.train
        unlabelled = np.delete(np.arange(len(pool)), self.choice.withheld_ids)
        order = PoolOrder(pool.blocks[unlabelled], train.batch_size, train.unlabelled_ratio, self.config.seed)
        return Sampler(self.choice.ids, unlabelled, order, self.ranks.share(train.batch_size))


def _check_batch_size(batch_size: int, ranks: Ranks) -> None:
    if batch_size % ranks.size:
        allowed = ", ".join(str(count) for count in range(1, batch_size + 1) if batch_size % count == 0)
        raise UserError(
            f"train.batch_size={batch_size} does not divide among {ranks.size} ranks. Use {allowed} ranks, "
            f"or set train.batch_size={batch_size + -batch_size % ranks.size}."
        )


def _open_data(config: Config) -> tuple[Dataset, LabelChoice, list[str]]:
    """The images and labels, chosen afresh or as in the run that the job goes on from, and notes on them."""
    data = config.data
    if not data.root:
        raise UserError("data.root is not set. Run `pivotalign prepare SOURCE OUT`, then add data.root=OUT.")
    present, earlier = open_dataset(data.root, data.cache_dir, data.cache_gb), run_to_go_on_from(config)
    known = earlier and as_known(present, earlier)
    # A finished run's command on a grown set asks for a new run, so it must be told that this one differs.
    if earlier and known and (known is present or not RunFolder(config.run_dir).summary()):
        # The holdout is not drawn again, as that would need the `model.init_from` run and the rules of its release.
        stored, notes = earlier.labels(), [] if known is present else [_what_changed(config, known, earlier)]
        withheld = stored.get("withheld_ids", stored["holdout_ids"])
        data = data.model_copy(update={"exact_labels": earlier.record().network["classes"] + data.exact_labels})
        return known, choose_labels(known, data, config.seed, seen_keys(earlier, known), withheld), notes

    inherited, notes = NO_KEYS, []
    if start := starting_run(config):
        try:
            inherited = seen_keys(start, present)
        except UserError:
            notes.append(f"{start.path} has no record of its labelled images, so the score cannot leave them out.")
    return present, choose_labels(present, data, config.seed, inherited), notes


def _what_changed(config: Config, known: Dataset, earlier: RunFolder) -> str:
    gone = int((~known.pool.is_present(np.arange(len(known.pool)))).sum())
    if (share := gone / len(known.pool)) > config.data.max_corrupt:
        raise UserError(
            f"{gone:,} of the {len(known.pool):,} images that {earlier.path} began with have left {known.root}. "
            f"Put them back, or add data.max_corrupt={min(1, 2 * share):.2g} to train on others in their place."
        )
    but = f", but for {gone:,} that were removed" if gone else ""
    return f"{known.root} has changed. The run goes on with the {len(known.pool):,} images that it began with{but}."


class Trainer:
    loader: Loader
    trust = 1.0
    """How much of their vote the pivots keep."""

    def __init__(self, setup: Setup, source: RunFolder | None = None) -> None:
        """`source` is the run whose checkpoint will be loaded."""
        self.setup, self.config, self.ranks = setup, config, ranks = setup, setup.config, setup.ranks
        with ranks.together():
            check_memory(config, setup.spec, setup.method.views, ranks)
        with ranks.together():
            torch.manual_seed(config.seed)
            self.method = method = setup.method(config, setup.data, ranks).to(ranks.device)
            if list(method.parameters()):
                raise UserError(
                    f"{config.method.name} has parameters, which would not train. Return them from `heads`."
                )
            torch.manual_seed(config.seed)  # Again, so that every method starts from the same network.
            network = starting_network(config.model, setup.spec, DTYPES[config.train.precision], source, method.heads)
            self.fitted = fitted_weights(source) if source else {}
        if network.encoder.loaded:
            ranks.say(network.encoder.loaded)
        self.workers, self.encoder = Workers.of(config, ranks), network.encoder
        self.features: Features | None = None
        if setup.spec.frozen:
            with closing(self.workers):
                self.loader = self._load_features(network, fit=source is None)
        else:
            self.loader = ImageLoader(
                config, setup.dataset, setup.sampler(), setup.choice.labels, method.views, self.workers
            )
        self.fixed = {name: weights.detach().cpu() for name, weights in fixed_weights(network).items()}
        self.views_per_step = self._count(method.views)
        self.flops_per_step = step_flops(
            forward_flops(network), self.views_per_step, self._count(method.gradient_views)
        )
        true_labels = np.where(setup.choice.is_seen, -1, setup.dataset.pool.labels).astype(np.int32)
        self.step = TrainStep(config, network.trained_part(), method, torch.from_numpy(true_labels), ranks)

    def evaluate(self, *, labels_only: bool = False) -> Evaluation | None:
        """Of the averaged model. All ranks must call it, and all get the same answer."""
        if not (images := self.setup.evaluation):
            return None
        with self._averaged(0 if labels_only else self.trust) as model:
            predictor = Predictor(self._as_network(model), self.ranks, self.workers, self.features)
            predictions = join(predictor.over_split(images.split, images.ids))
        return score(predictions, images, self.setup.spec.classes) if predictions.keys else None

    def fall_back_if_need_be(self) -> LabelCheck | None:
        """Sets how far the pivots are trusted from here on. All ranks must call it."""
        if not (self.setup.spec.sums_pivots and isinstance(self.loader, FeatureLoader)):
            return None
        with self._averaged(1) as heads:
            check = check_on_labels(heads, *self.loader.labelled_directions(), self.setup.data.unlabelled)
        check = self.ranks.collect(check)[0]
        self.trust = check.trust
        return check

    def final_weights(self) -> Tensors:
        """All ranks must call it, and the main one gets them."""
        with self._averaged(self.trust) as model:
            return self.fixed | model.state_dict() if self.ranks.is_main else {}

    @contextmanager
    def _averaged(self, trust: float) -> Iterator[Any]:
        with self.step.ema.whole() as model:
            yield model.trusting(trust) if isinstance(model, Heads) and model.spec.sums_pivots else model

    def _load_features(self, network: Network, fit: bool) -> Loader:
        setup, ranks, workers = self.setup, self.ranks, self.workers
        to_device(self.encoder, ranks.device)
        if fit:
            self.fitted = fit_positions(self.config, setup.dataset.pool, self.encoder, ranks, workers)
        self.features = features = Features(self.config, self.encoder, ranks)
        if setup.evaluation and setup.evaluation.split is not setup.dataset.pool:
            features.extract_centres(setup.evaluation.split, workers)
        loader = FeatureLoader(
            features, setup.dataset, setup.sampler(), setup.choice.labels, self.method.views, workers
        )
        if fit:
            self.fitted |= loader.fit(network.heads)
        return loader

    def _as_network(self, trained: Any) -> Network:
        return Network(self.encoder, trained) if isinstance(trained, Heads) else trained

    def _count(self, views: tuple[str, ...]) -> int:
        train = self.config.train
        return train.batch_size * sum(1 if name == "labelled" else train.unlabelled_ratio for name in views)
