"""A run's weights: where they start, what its folder keeps of them, and its network from that folder alone."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pivotalign_scale.config import ModelConfig
from pivotalign_scale.distributed import DTYPES, Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.io.atomic import replacing
from pivotalign_scale.models import ExtraHeads, Network, Tensors, statistics, stored_name, to_device
from pivotalign_scale.models.spec import NetworkSpec
from pivotalign_scale.runs import RunFolder, reading
from pivotalign_scale.runs.checkpoints import Checkpoints, write_tensors


def starting_network(
    model: ModelConfig, spec: NetworkSpec, dtype: torch.dtype, source: RunFolder | None, extra: ExtraHeads | None = None
) -> Network:
    """With `source`, whose checkpoint holds all that trains, the starting weights need not be found again."""
    files = [path for path in (source.weights, source.fixed, source.fitted) if path.exists()] if source else []
    # Up to format 4, a frozen run in progress kept only what it had fitted.
    afresh = source is None or (spec.frozen and files in ([], [source.fitted]))
    # Beside a user's own backbone, which brings its weights, any others still need timm's.
    pretrained = afresh and not model.init_from and (model.pretrained or bool(spec.others))
    network = Network.build(spec, pretrained, dtype, extra)
    if afresh and model.init_from:
        start_from(network, model.init_from)
    for path in files:
        with reading(path):
            network.load_state_dict(load_file(path), strict=False)
    return network


def fitted_weights(folder: RunFolder) -> Tensors:
    with reading(folder.fitted):
        return load_file(folder.fitted) if folder.fitted.exists() else {}


def fixed_weights(network: Network) -> Tensors:
    """Those that no checkpoint holds."""
    if network.spec.frozen:
        return network.encoder.state_dict()
    return {stored_name(name): weights for name, weights in network.named_parameters() if not weights.requires_grad}


def keep_fixed_weights(folder: RunFolder, fixed: Tensors, fitted: Tensors) -> None:
    """A run that is resumed leaves them as they are."""
    rest = {name: weights for name, weights in fixed.items() if name not in fitted}
    for path, weights in (folder.fitted, fitted), (folder.fixed, rest):
        if not folder.has_checkpoints():
            path.unlink(missing_ok=True)
        if weights and not path.exists():
            _write(path, weights)


def keep_final_weights(folder: RunFolder, weights: Tensors) -> None:
    _write(folder.weights, weights)
    folder.fixed.unlink(missing_ok=True)


@torch.random.fork_rng(devices=[])
def load_network(run: str | Path, ranks: Ranks, dtype: torch.dtype | None = None) -> Network:
    """The final weights, or the newest checkpoint's EMA while the run is in progress. Ready for evaluation."""
    folder = RunFolder(run)
    spec, precision = NetworkSpec(**folder.record().network), folder.config().train.precision
    # The run's own precision reproduces its score. Where that is slow, fp32 is at least as exact.
    dtype = dtype or DTYPES[precision if precision == ranks.fastest_precision() else "fp32"]
    if folder.weights.exists():
        network = Network.build(spec, dtype=dtype)
        try:
            weights = load_file(folder.weights)
            # A method's own heads serve only its training.
            network.load_state_dict({name: one for name, one in weights.items() if not name.startswith("extra.")})
        except (SafetensorError, RuntimeError) as error:
            raise UserError(f"{folder.weights} is damaged, or is not this run's: {error}") from error
    else:
        network = _in_progress(folder, spec, dtype, ranks)
    return to_device(network.eval(), ranks.device)


@torch.no_grad()
def start_from(network: Network, run: str) -> None:
    """Copy an earlier run's weights. Classes are matched by name; new classes and new heads keep their random start."""
    earlier = load_network(run, Ranks())
    own = network.state_dict()
    given = {name: value for name, value in earlier.state_dict().items() if name in own}
    if any(
        name not in given or given[name].shape != own[name].shape
        for name in own
        if name.startswith(("backbone.", "others."))
    ):
        raise UserError(
            f"model.init_from: {run} has another backbone ({earlier.spec.backbone} at "
            f"{earlier.spec.preprocessing.size} px). Use the same model.backbone and views.size."
        )
    if network.spec.axes or earlier.spec.axes:  # Such heads read axes that follow from their own run's labels.
        given = {name: value for name, value in given.items() if name.startswith(("backbone.", "others."))}
    places = {name: place for place, name in enumerate(earlier.spec.classes)}
    ours = [place for place, name in enumerate(network.spec.classes) if name in places]
    theirs = [places[network.spec.classes[place]] for place in ours]
    for name, value in given.items():
        if name == "pivots" or name.startswith("classifier."):
            if value.shape[1:] == own[name].shape[1:]:
                own[name][ours] = value[theirs]
        elif value.shape == own[name].shape:
            own[name].copy_(value)


@torch.no_grad()
def _in_progress(folder: RunFolder, spec: NetworkSpec, dtype: torch.dtype, ranks: Ranks) -> Network:
    checkpoint = Checkpoints(folder.checkpoints, ranks).newest()
    if checkpoint is None:
        raise UserError(f"{folder.path} has no weights yet. Wait for its first checkpoint.")
    network = starting_network(folder.config_from_here().model, spec, dtype, folder)
    for name, parameter in network.named_parameters():
        if (average := f"ema/{stored_name(name)}") in checkpoint.runs:
            parameter.copy_(checkpoint.read(average).view(parameter.shape))
    if buffers := statistics(network.trained_part()):
        saved, start = checkpoint.read("ema_statistics").view(checkpoint.world_size, -1).mean(0), 0
        for buffer in buffers:
            buffer.copy_(saved[start : (start := start + buffer.numel())].view(buffer.shape))
    return network


def _write(path: Path, weights: Tensors) -> None:
    with replacing(path) as draft:
        write_tensors(draft, weights)
