"""All that it takes to rebuild a run's network and prepare its input, without the run's data."""

import difflib
import re
from typing import Any, Literal

import timm
from pydantic import BaseModel

from pivotalign_scale.config import Config, ModelConfig
from pivotalign_scale.config.imports import IMPORT_PATH
from pivotalign_scale.errors import UserError
from pivotalign_scale.io.files import user_path
from pivotalign_scale.models import timm_models  # noqa: F401  # It registers them with timm.

LEAST_AXES, AXES_PER_CLASS, MOST_AXES = 256, 12, 1024


class Preprocessing(BaseModel, frozen=True):
    """Evaluation's input: the whole image or its central square, resized to `size`, then normalised."""

    size: int
    crop: float
    """The central square's share of the short side."""
    crop_mode: Literal["center", "squash"] = "center"
    """As timm has it: `squash` takes the whole image."""
    interpolation: Literal["bilinear", "bicubic"]
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stored_size: int | None = None
    """A larger image is first shrunk to this short side, as `prepare` shrank the run's own."""
    keeps_strips: bool = False
    """Whether that leaves a strip longer than other images."""
    levels: tuple[float, ...] | Literal["8-bit", "legacy"] = "legacy"
    """The values of a deep image that become evenly spaced greys from black to white, as in the run's set."""

    @property
    def exported_levels(self) -> tuple[float, ...] | None:
        return self.levels if isinstance(self.levels, tuple) else None


class NetworkSpec(BaseModel, frozen=True):
    classes: list[str]
    preprocessing: Preprocessing
    backbone: str
    options: dict[str, Any]
    """Arguments for `timm.create_model`."""
    layers: list[int] = []
    centre_pool: bool = False
    others: list[NetworkSpec] = []
    """Further backbones."""
    frozen_width: int
    """Width of the layer between a frozen backbone and the heads; 0 if the backbone trains."""
    whitened: bool = False
    """Whether a square linear map comes between them."""
    axes: int = 0
    """Above 0, a linear map to at most this many directions does, and the heads have an anchor."""
    embedding: int
    """0 for a method with no projector, whose embedding is the normalised features."""
    projector: Literal["linear", "mlp"]
    pivots_per_class: int
    """0 for a method with no pivots."""
    pivot_vote: float = 0.0
    """The pivots' share of the logits, outside training."""
    sums_pivots: bool = False
    """Whether a pivot is a sum of embeddings, followed by their mass. Otherwise only its direction counts."""

    @property
    def frozen(self) -> bool:
        return self.frozen_width > 0


def describe(
    config: Config,
    classes: list[str],
    channels: int,
    *,
    projector: bool = True,
    pivots: bool = True,
    sums_pivots: bool = False,
    **storage: Any,
) -> NetworkSpec:
    """The three flags are the method's, and `storage` is the last three fields of `Preprocessing`.

    `model.layers` and `model.pivot_vote` count as off while they are `auto`.
    """
    model, views = config.model, config.views
    is_anchored, layers = model.freeze and model.anchor, [] if model.layers == "auto" else model.layers
    backbone = re.sub("(?<=^local-dir:).+", lambda folder: str(user_path(folder[0])), model.backbone)
    try:
        settings = timm.models.PretrainedCfg() if IMPORT_PATH.fullmatch(backbone) else _timm_settings(backbone)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"model.backbone={backbone} cannot be loaded: {error}") from error
    size = settings.input_size[-1] if views.size == "auto" else views.size
    options: dict[str, Any] = {"img_size": size} if settings.fixed_input_size else {}
    if model.drop_path:
        options["drop_path_rate"] = model.drop_path
    others = [
        Config(views=views.model_copy(update={"size": size}), model=ModelConfig(backbone=name))
        for name in (model.more_backbones if model.freeze else [])
    ]
    return NetworkSpec(
        classes=classes,
        preprocessing=Preprocessing(
            size=size,
            crop=1 if views.eval_crop == "whole" else views.eval_crop,
            crop_mode="squash" if views.whole else "center",
            interpolation=views.interpolation,
            channels=channels,
            mean=settings.mean,
            std=settings.std,
            **storage,
        ),
        backbone=backbone,
        options=options | model.options,
        layers=layers,
        centre_pool=model.centre_pool and bool(layers),
        others=[describe(other, [], channels) for other in others],
        frozen_width=model.frozen_width if model.freeze else 0,
        whitened=model.freeze and model.whiten and not is_anchored,
        axes=min(max(LEAST_AXES, AXES_PER_CLASS * len(classes)), MOST_AXES) if is_anchored else 0,
        embedding=model.embedding if projector or (pivots and not sums_pivots) else 0,
        projector=model.projector,
        pivots_per_class=model.pivots_per_class if pivots else 0,
        pivot_vote=model.pivot_vote if pivots and model.pivot_vote != "auto" else 0,
        sums_pivots=sums_pivots,
    )


def _timm_settings(backbone: str) -> timm.models.PretrainedCfg:
    source, name = timm.models.parse_model_name(backbone)
    if source:
        load = (
            timm.models.load_model_config_from_hf
            if source == "hf-hub"
            else timm.models._hub.load_model_config_from_path
        )
        return timm.models._builder.resolve_pretrained_cfg(name, load(name)[0])
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        raise UserError(f"model.backbone: timm has no model '{name}'. The closest are: {', '.join(close) or 'none'}.")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tags = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise UserError(f"model.backbone: {error} Use one of: {', '.join(tags)}.") from error
