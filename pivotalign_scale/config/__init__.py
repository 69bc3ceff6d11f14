"""Every setting but the methods' own, with its type, default and meaning, as docs/configuration.md lists them."""

from enum import IntEnum
from typing import Annotated, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

Operation = Literal[
    "identity", "autocontrast", "equalize", "brightness", "colour", "contrast", "sharpness",
    "posterize", "solarize", "rotate", "shear_x", "shear_y", "translate_x", "translate_y",
]  # fmt: skip
BackendName = Literal["ddp", "fsdp2", "zero1", "zero2", "zero3"]
Precision = Literal["fp32", "bf16", "fp16"]
Auto = Literal["auto"]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
# Far above any real use. Past these, a number overflows, or a loop over it seems to hang.
Loops = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[int, Field(ge=1, le=2**16)]
Total = Annotated[int, Field(ge=1, le=10**15)]


class MayChange(IntEnum):
    """When a key may differ from what a run has stored. Each case allows those before it too."""

    NEVER = 0
    ON_CONTINUING = 1
    ON_RESUMING = 2
    ALWAYS = 3


T = TypeVar("T")  # Not `type` statements, which would hide the marks from a field.
# It changes what the coming steps learn, but not the shape or the meaning of the state.
Retunable = Annotated[T, MayChange.ON_CONTINUING]
# It follows the hardware or changes how a step is computed, or what it points to is compared by content.
Resumable = Annotated[T, MayChange.ON_RESUMING]
# Where things lie and what is reported. It does not tell one run from another.
Housekeeping = Annotated[T, MayChange.ALWAYS]
# Each machine that opens the run decides for itself. That is None here, and `auto` in a file.
PerMachine = Annotated[
    T | None,
    BeforeValidator(lambda value: None if value == "auto" else value),
    PlainSerializer(lambda value: "auto" if value is None else value),
    MayChange.ALWAYS,
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @classmethod
    def may_change(cls, key: str) -> MayChange:
        """`key` is dotted, and may lead into a section."""
        name, _, rest = key.partition(".")
        if (field := cls.model_fields.get(name)) and isinstance(field.default, Section):
            return field.default.may_change(rest)
        return max(
            (mark for mark in field.metadata if isinstance(mark, MayChange)) if field else (), default=MayChange(0)
        )


class DataConfig(Section):
    root: Housekeeping[str] = ""
    """What `pivotalign prepare` wrote: a path or URL."""
    labels: Resumable[str] = "all"
    """`all`, a total (`40`), a share (`10%`), an STL-10 fold (`fold0`), a list of names, or a CSV of path and label."""
    exact_labels: Resumable[list[str]] = []
    """Labels in that CSV that are classes just as they are written, such as `[none, skip]`."""
    no_label: Resumable[list[str]] = []
    """Further labels in that CSV that mean "no label"."""
    holdout: Decay = 0.0
    """Share of the labelled images set aside for scoring, and taken out of the pool. Replaces the evaluation set."""
    workers: PerMachine[Natural] = None
    """Decoding processes a rank, in training and after it. `auto` is none on CPU, else its share of the cores."""
    memory_gb: Housekeeping[NonNegative] = 4.0
    """A pool that fits in this much memory a rank is decoded once a run."""
    cache_dir: PerMachine[str] = None
    """Where remote shards and frozen features are kept. `auto` is the node's disk for shards, and home for features."""
    cache_gb: PerMachine[Positive] = None
    """Most disk space that remote shards may take on a node. `auto` is half of what is free."""
    max_corrupt: Housekeeping[Share] = 0.01
    """Share of the images that may fail to decode before the run stops."""


class ViewsConfig(Section):
    size: Size | Auto = "auto"
    """Side of the network's square input. `auto` is the backbone's own."""
    crop: Literal["padded", "resized", "none"] = "resized"
    """Weak crop: shift a reflected image, take a random resized crop, or do not crop at random."""
    padding: Share = 0.125
    """Largest shift of a padded crop, as a share of the side."""
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Smallest share of the image that a resized crop covers. With `eval_crop: whole`, a strip is not cropped."""
    weak_min_area: Annotated[float, Field(gt=0, le=1)] | None = None
    """The same for the labelled and the weak view, if they are to be cropped more gently than the strong one."""
    flip: bool = True
    """Mirror half of the views. Turn it off for digits and text."""
    vertical_flip: bool = False
    """Turn half of the views upside down, for images that have no top, such as aerial or microscope ones."""
    quarter_turns: bool = False
    """Turn each view by a random multiple of 90 degrees."""
    operations: list[Operation] = Field(default=list(get_args(Operation)), min_length=1)
    """What RandAugment draws from."""
    operations_per_view: Annotated[int, Field(ge=0, le=100)] = 2
    """RandAugment operations in a strong view."""
    cutout: Share = 0.5
    """Largest side of the grey square in a strong view, as a share of the side."""
    jitter: Share = 0.0
    """Strength of a strong view's colour jitter (brightness, contrast and saturation; a quarter of it for hue)."""
    jitter_chance: Share = 0.8
    """Share of strong views that are jittered."""
    grey_chance: Share = 0.0
    """Share of strong views turned grey."""
    blur_chance: Share = 0.0
    """Share of strong views that get a Gaussian blur."""
    custom: str | None = None
    """`package.module:function`, your own batched stage of the strong view."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """How crops are resized, in training and in evaluation."""
    eval_crop: Annotated[float, Field(gt=0, le=1)] | Literal["whole"] = "whole"
    """`whole` squashes each image to a square, in training too. A number is a centre crop's share of the short side."""

    @property
    def whole(self) -> bool:
        return self.eval_crop == "whole"


class ModelConfig(Section):
    backbone: str = "resnet50"
    """Any timm name, or `wrn_28_2`, `wrn_28_8`, `wrn_37_2`, `small_cnn`, or your own as `package.module:Class`."""
    layers: list[int] | Auto = "auto"
    """Blocks of the backbone, from 0, whose mean outputs join its features. `auto` is four when anchored, else none."""
    centre_pool: bool = True
    """Take each of those blocks a second time, weighted towards the middle of the image."""
    more_backbones: list[str] = []
    """Further timm backbones, with timm's weights, whose features are added when frozen."""
    pretrained: bool | str = False
    """True, false or a weights file."""
    freeze: bool = False
    """Train only the heads, on features that are computed once and cached."""
    frozen_views: Loops = 2
    """Weak and strong views cached for each image when frozen, for a method that has strong views."""
    fit_positions: bool = True
    """Fit a frozen transformer's position embeddings to a `views.size` under 224, rather than interpolate them."""
    anchor: bool = True
    """When frozen, let the labels weigh the layers, and build on a linear model of the labels alone."""
    whiten: bool = True
    """Without the anchor, map frozen features to what an image shares with its nearest neighbours in the pool."""
    frozen_width: Size = 256
    """Width of the layer trained on top of frozen features."""
    init_from: str | None = None
    """An earlier run whose weights start this one."""
    embedding: Size = 64
    """Length of the embeddings and pivots."""
    projector: Literal["linear", "mlp"] = "mlp"
    """Two layers, as printed, or one."""
    pivots_per_class: Loops = 3
    """K, the sub-classes that each class may form."""
    pivot_vote: Share | Auto = "auto"
    """The pivots' share of a prediction's logits. `auto` is a half for `anchored`, else 0."""
    drop_path: Decay = 0.0
    """Stochastic depth, for backbones that have it."""
    options: dict[str, bool | int | float | str] = {}
    """Further arguments for `timm.create_model`, or for your own backbone's class."""


FROZEN_ONLY = ("frozen_views", "fit_positions", "anchor", "whiten", "frozen_width", "more_backbones")


class MethodConfig(Section, extra="allow"):
    """Its other keys are the method's own, which checks them."""

    name: str = "auto"
    """One of those below, or `package.module:Class`. `auto` is `anchored` when frozen, else `pivotalign`."""


class OptimizerConfig(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    """SGD with Nesterov momentum, or AdamW."""
    lr: Retunable[Positive] = 0.03
    """Peak learning rate."""
    momentum: Retunable[Annotated[float, Field(gt=0, lt=1)]] = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: Retunable[NonNegative] = 5e-4
    """Not applied to biases, normalisation layers, position embeddings or pivots."""
    layer_decay: Retunable[Annotated[float, Field(gt=0, le=1)]] = 1.0
    """Each backbone layer learns at this times the rate of the layer above it."""
    backbone_lr_scale: Retunable[Positive] = 1.0
    """The backbone's learning rate, relative to the heads'."""
    warmup: Retunable[Decay] = 0.0
    """Share of the steps over which the rate rises from zero."""
    schedule: Retunable[Literal["cosine", "fixmatch"]] = "cosine"
    """A half cosine down to zero, or FixMatch's cos(7 pi k / 16 K)."""
    clip_norm: Retunable[Positive | None] = None
    """Largest norm of the whole gradient."""
    restart_step: Resumable[Natural] = 0
    """Where the rate warms up again. Each run fills it in: the last step of `train.continue_from`, or 0."""


class TrainConfig(Section):
    steps: Retunable[Total | Auto] = "auto"
    """Optimizer steps. `auto` follows pool size, label count and class count."""
    continue_from: Retunable[str | None] = None
    """A finished run to train further, with all its state. `train.steps` includes that run's steps."""
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 64
    """Labelled images a step over all ranks. The rank count must divide it."""
    unlabelled_ratio: Loops = 7
    """Unlabelled images for each labelled one."""
    micro_batch: Resumable[Count | None] = None
    """Most labelled images (with their unlabelled ones) that a rank takes at once; past it, gradients accumulate."""
    backend: Resumable[BackendName | Auto] = "auto"
    """`auto` is what the Accelerate launcher was told, else `ddp`."""
    precision: Resumable[Precision | Auto] = "auto"
    """`auto` is what the launcher was told, else the fastest safe one for the device."""
    compile: Resumable[bool | Auto] = "auto"
    """Use torch.compile. `auto` does on a GPU with a C compiler, for runs of 10,000 steps or more."""
    activation_checkpointing: Resumable[bool] = False
    """Recompute the backbone's activations in the backward pass, to save memory."""
    sync_batchnorm: bool = False
    """Share BatchNorm statistics between the ranks."""
    ema: Retunable[Decay] = 0.999
    """Decay of the weights' moving average, which is the model that is scored and saved."""
    log_every: Housekeeping[Count] = 50
    """Steps between lines of `metrics.jsonl`."""
    eval_every: Housekeeping[Count | None] = None
    """Steps between evaluations. The final model is always evaluated."""
    checkpoint_every: Housekeeping[Count] = 2000
    """Steps between checkpoints."""
    keep_checkpoints: Housekeeping[Count] = 2
    """How many of the newest checkpoints stay."""
    profile: Housekeeping[bool] = False
    """Trace five steps after the warm-up into the run's `profile/`, and list the costliest operations."""
    timeout_s: Housekeeping[Annotated[float, Field(gt=0, le=10**9)]] = 600.0
    """How long a rank waits for the others before it gives up."""
    trackers: Housekeeping[list[Literal["tensorboard", "wandb", "mlflow"]]] = ["tensorboard"]
    """Where the metrics go besides `metrics.jsonl`."""


class Config(Section):
    run_dir: Housekeeping[str] = "runs/default"
    """The run's folder. Running the same command again resumes it. The default is `runs/` and the recipe's name."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    """Fixes the labelled subset, the data order, the views and the initial weights."""
    data: DataConfig = DataConfig()
    views: ViewsConfig = ViewsConfig()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()


class ResolvedViews(ViewsConfig):
    size: Size


class ResolvedModel(ModelConfig):
    layers: list[int] = []
    pivot_vote: Share = 0.0


class ResolvedTrain(TrainConfig):
    steps: Total
    backend: BackendName
    precision: Precision
    compile: bool


class Resolved(Config):
    """The settings that a run trains with and stores: no `auto` is left, and `method` has all of that method's keys."""

    views: ResolvedViews
    model: ResolvedModel
    train: ResolvedTrain
