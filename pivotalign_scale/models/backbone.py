"""A backbone, timm's or the user's, with its starting weights: random, timm's own, or a file's."""

import copy
import math
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from torch import nn

from pivotalign_scale.config.imports import IMPORT_PATH, find
from pivotalign_scale.errors import UserError
from pivotalign_scale.io.files import user_path
from pivotalign_scale.models.pretrained import Match, Tensors, best_match, read_tensors
from pivotalign_scale.models.spec import NetworkSpec


def create_backbone(spec: NetworkSpec, pretrained: bool | str) -> tuple[nn.Module, str | None]:
    """The backbone, and a line for the log that says what was loaded into it."""
    if not isinstance(pretrained, str):
        from_timm = pretrained and not IMPORT_PATH.fullmatch(spec.backbone)
        return _create(spec, pretrained), f"Loaded timm's weights for {spec.backbone}." if from_timm else None
    path = user_path(pretrained)
    if path.is_dir():
        raise UserError(f"model.pretrained: {path} is a folder. Give a weights file, or a run as model.init_from.")
    if not path.is_file():
        raise UserError(f"model.pretrained: there is no file '{pretrained}'. Give true, false or a weights file.")
    # timm's loader passes over whatever does not match. Only its filter is wanted, and this call alone is given that.
    with mock.patch("timm.models._builder.load_pretrained") as loader:
        backbone = _create(spec, pretrained)
    tensors = _read(path, backbone)
    match = best_match(tensors, backbone, loader.call_args.kwargs["filter_fn"] if loader.called else None)
    _refuse_unless_whole(match, tensors, spec, path)
    backbone.load_state_dict(match.fitting, strict=False)
    fresh = f" It has no {' or '.join(match.fresh)}, which start afresh." if match.fresh else ""
    inputs = spec.preprocessing
    return backbone, (
        f"Loaded {spec.backbone} from {path}: {len(match.fitting):,} of the file's {len(tensors):,} tensors"
        f"{_under(match)}.{fresh} Inputs are normalised by mean {inputs.mean}, std {inputs.std}."
    )


def outline(spec: NetworkSpec) -> nn.Module:
    """The backbone's layers and shapes, which take no memory. A user's own code may need real tensors."""
    with torch.device("cpu" if IMPORT_PATH.fullmatch(spec.backbone) else "meta"):
        return _create(spec, False)


def spread_layers(spec: NetworkSpec) -> list[int]:
    """Up to four blocks or stages, evenly spaced up to the last, if the backbone can give their maps."""
    if IMPORT_PATH.fullmatch(spec.backbone):
        return []
    backbone: Any = outline(spec).eval()
    count, size = len(getattr(backbone, "feature_info", ())), spec.preprocessing.size
    layers = sorted({math.ceil(count * quarter / 4) - 1 for quarter in range(1, 5)})
    try:
        with torch.device("meta"):
            _, maps = backbone.forward_intermediates(
                torch.empty(1, 3, size, size), layers, norm=True, output_fmt="NCHW"
            )
    except AttributeError, AssertionError, IndexError, RuntimeError, TypeError:
        return []
    return layers if count and all(one.ndim == 4 for one in maps) else []


def _create_own(spec: NetworkSpec) -> nn.Module:
    given = find("model.backbone", spec.backbone)
    if isinstance(given, nn.Module):
        return copy.deepcopy(given).cpu()
    # Run folders get passed around, and must not be able to call just any function with arguments of their choice.
    if not (isinstance(given, type) and issubclass(given, nn.Module)):
        raise UserError(f"model.backbone={spec.backbone} is not a torch.nn.Module or a class derived from it.")
    try:
        return given(**spec.options)
    except TypeError as error:
        raise UserError(
            f"model.backbone={spec.backbone} does not take model.options={spec.options}: {error}"
        ) from error


def _create(spec: NetworkSpec, pretrained: bool | str) -> nn.Module:
    if IMPORT_PATH.fullmatch(spec.backbone):
        return _create_own(spec)
    try:
        return timm.create_model(spec.backbone, pretrained=bool(pretrained), num_classes=0, **spec.options)
    except Exception as error:  # timm and the hub each raise their own kinds
        raise UserError(
            f"timm could not build {spec.backbone} with model.pretrained={pretrained} and {spec.options}: {error}\n"
            "Check model.options and model.drop_path; without a network, give model.pretrained a weights file."
        ) from error


def _read(path: Path, backbone: nn.Module) -> Tensors:
    try:
        tensors = _read_jax(path, backbone) if path.suffix == ".npz" else read_tensors(path)
    except Exception as error:  # A damaged file fails in any of its reader's ways.
        # PyTorch buries the cause in advice on how to run the file's code.
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"model.pretrained: {path} cannot be read as weights: {cause}\nIf it is cut short, fetch it again. "
            "Give a state dict or checkpoint from torch.save, a .safetensors file, or a JAX .npz that timm can load."
        ) from error
    if not tensors:
        raise UserError(f"model.pretrained: {path} holds no state dict. Save model.state_dict(), not the model.")
    return tensors


@torch.no_grad()
def _read_jax(path: Path, backbone: nn.Module) -> Tensors:
    """timm copies these straight into a model, so a model of NaNs shows what it set."""
    if not hasattr(backbone, "load_pretrained"):
        raise ValueError("timm reads .npz files only into vision transformers and BiT ResNets")
    blank = copy.deepcopy(backbone)
    floats = {name: tensor for name, tensor in blank.state_dict().items() if tensor.is_floating_point()}
    for tensor in floats.values():
        tensor.fill_(torch.nan)
    blank.load_pretrained(str(path))  # type: ignore[operator]
    return {name: tensor for name, tensor in floats.items() if not tensor.isnan().all()}


def _refuse_unless_whole(match: Match, tensors: Tensors, spec: NetworkSpec, path: Path) -> None:
    faults = {
        "missing": match.missing,
        "of another shape": match.misshapen,
        # A transformer can be cut short on purpose.
        "for layers that it lacks": [] if "depth" in spec.options else match.surplus,
    }
    if any(faults.values()):
        wanted = len(match.fitting) + len(match.missing) + len(match.misshapen)
        counts = "; ".join(f"{len(names):,} {fault}, such as {names[0]}" for fault, names in faults.items() if names)
        raise UserError(
            f"model.pretrained: {path} does not fit {spec.backbone}. It fills {len(match.fitting):,} of the backbone's "
            f"{wanted:,} tensors{_under(match)}: {counts}. "
            f"The file has {len(tensors):,}, such as {next(iter(tensors))}.\n"
            "Set model.backbone to the network that the file was trained as."
        )
    if broken := [name for name, tensor in match.fitting.items() if not tensor.float().isfinite().all()]:
        raise UserError(
            f"model.pretrained: {len(broken):,} of the {len(match.fitting):,} backbone tensors in {path} are not "
            f"finite, such as {match.prefix}{broken[0]}. Give a checkpoint from before that training diverged."
        )


def _under(match: Match) -> str:
    return f", from under '{match.prefix}'" if match.prefix else ""
