"""The one place where `auto` settings get their values. All ranks get the same ones."""

import os
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from pivotalign_scale import launcher
from pivotalign_scale.config import FROZEN_ONLY, Config, Resolved
from pivotalign_scale.config.imports import IMPORT_PATH
from pivotalign_scale.config.recipes import set_by_user, validate
from pivotalign_scale.data.labels import FORMS
from pivotalign_scale.data.shards import Dataset
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.frozen import cached_views
from pivotalign_scale.methods import METHODS, method_settings
from pivotalign_scale.methods.base import DataInfo, Method
from pivotalign_scale.models.backbone import outline, spread_layers
from pivotalign_scale.models.spec import NetworkSpec, describe

STEPS_WORTH_COMPILING = 10_000


def network_spec(config: Config, method: type[Method], classes: list[str], dataset: Dataset) -> NetworkSpec:
    """It is described twice, as the layers that `auto` takes follow from the backbone."""

    def described(**values: Any) -> NetworkSpec:
        own = config.model_copy(update={"model": config.model.model_copy(update=values)})
        heads = {"projector": method.uses_projector, "pivots": method.uses_pivots, "sums_pivots": method.sums_pivots}
        return describe(own, classes, dataset.channels, **heads, **dataset.storage)

    spec, values = described(), dict[str, Any]()
    if config.model.layers == "auto" and spec.axes:
        values["layers"] = spread_layers(spec)
    if config.model.pivot_vote == "auto" and method.sums_pivots:
        values["pivot_vote"] = 0.5
    return described(**values) if values else spec


def resolve(config: Config, method: type[Method], data: DataInfo, spec: NetworkSpec, ranks: Ranks) -> Resolved:
    train, settings = config.train, config.model_dump()
    # Ten passes over the pool and the labels, and time for every class to form. A sum needs each image only once.
    unlabelled = data.unlabelled * (1 if method.sums_pivots else 10)
    passes = max(unlabelled // (train.batch_size * train.unlabelled_ratio), 10 * len(data.labels) // train.batch_size)
    steps = max(1000, 25 * data.classes, passes) if train.steps == "auto" else train.steps
    backend = launcher.asked_backend() if train.backend == "auto" else train.backend
    settings["train"] |= {"steps": steps, "backend": backend, "precision": _precision(config, spec, ranks)}
    settings["train"]["compile"] = _compile(train.compile, steps, backend, ranks)
    settings["views"]["size"] = spec.preprocessing.size
    settings["model"] |= {
        key: getattr(spec, key) for key in ("layers", "pivot_vote") if settings["model"][key] == "auto"
    }
    own = method_settings(method, config, method.auto(config, data))
    name = next((name for name, built_in in METHODS.items() if built_in is method), config.method.name)
    settings["method"] = {"name": name, **own.model_dump(mode="json")}
    return validate(settings, Resolved)


def without_effect(given: Config, config: Resolved, method: type[Method], spec: NetworkSpec) -> list[str]:
    """A line for each reason why keys that the user has set change nothing."""
    model, views, name = config.model, config.views, config.method.name
    own = method.Settings(**config.method.model_dump(exclude={"name"}))
    strong = "operations operations_per_view cutout jitter jitter_chance grey_chance blur_chance custom"
    weak = "crop padding min_area weak_min_area flip vertical_flip quarter_turns"
    has_strong, is_own = spec.whitened or "strong" in method.views, IMPORT_PATH.fullmatch(model.backbone)
    has_no_views = model.freeze and not cached_views(config, method.views)
    rules = [
        (True, f"{name} has no such setting", "method", " ".join(given.method.model_fields_set - {"name", *dict(own)})),
        *((True, reason, "method", key) for key, reason in own.unused().items()),
        (not spec.embedding, f"{name} has no projector", "model", "embedding projector"),
        (not spec.pivots_per_class, f"{name} has no pivots", "model", "pivots_per_class pivot_vote"),
        (not has_strong, f"{name} has no strong view", "views", strong),
        (has_no_views, f"{name} takes each image as it is", "views", weak),
        (has_no_views, f"{name} takes each image as it is", "model", "frozen_views"),
        (spec.axes, "model.anchor is true", "model", "whiten"),
        (not spec.layers, "model.layers is empty", "model", "centre_pool"),
        (not model.freeze, "the backbone trains", "model", " ".join(FROZEN_ONLY)),
        (model.freeze, "the backbone is frozen", "model", "drop_path"),
        (model.freeze, "the backbone is frozen", "data", "memory_gb"),
        (model.freeze, "the backbone is frozen", "optimizer", "layer_decay backbone_lr_scale"),
        (model.freeze, "the backbone is frozen", "train", "activation_checkpointing"),
        ("#" in model.backbone, "the backbone is built already", "model", "options drop_path"),
        (is_own and model.pretrained is True, "the backbone brings its weights", "model", "pretrained"),
        (views.weak_min_area and not has_strong, f"{name} has no strong view", "views", "min_area"),
        (model.init_from, "model.init_from gives the weights", "model", "pretrained fit_positions"),
        ("img_size" not in spec.options, "the backbone takes any size", "model", "fit_positions"),
        (views.crop != "padded", f"views.crop is {views.crop}", "views", "padding"),
        (views.crop != "resized", f"views.crop is {views.crop}", "views", "min_area weak_min_area"),
        (not views.jitter, "views.jitter is 0", "views", "jitter_chance"),
        (not views.operations_per_view, "views.operations_per_view is 0", "views", "operations"),
        (FORMS.fullmatch(config.data.labels), "data.labels is not a table", "data", "exact_labels no_label"),
        ("://" not in config.data.root, "data.root is local", "data", "cache_gb"),
    ]
    reasons = {f"{section}.{key}": why for idle, why, section, keys in reversed(rules) if idle for key in keys.split()}
    idle_keys = {key: reasons[key] for key in set_by_user(given) if key in reasons}
    return [
        f"No effect, as {reason}: {', '.join(key for key in idle_keys if idle_keys[key] == reason)}."
        for reason in dict.fromkeys(idle_keys.values())
    ]


def _precision(config: Config, spec: NetworkSpec, ranks: Ranks) -> str:
    asked = launcher.asked_precision() if config.train.precision == "auto" else config.train.precision
    fastest = set(ranks.collect(ranks.fastest_precision()))
    if asked == "bf16" and "fp16" in fastest:
        raise UserError("A GPU of this job has no bf16, and would only emulate it. Set train.precision=fp16.")
    if asked:
        return asked
    if fastest != {"bf16"}:
        return "fp16" if "fp16" in fastest else "fp32"
    trains_on_cpu = ranks.device.type == "cpu" and not config.model.freeze
    return "fp32" if trains_on_cpu and _has_strided_depthwise_convolution(outline(spec)) else "bf16"


def _compile(asked: bool | str, steps: int, backend: str, ranks: Ranks) -> bool:
    long_gpu_run = ranks.device.type == "cuda" and steps >= STEPS_WORTH_COMPILING
    # ZeRO-3's hooks break the graph at every layer.
    if not (long_gpu_run and backend != "zero3" if asked == "auto" else asked):
        return False
    lacks = [f"rank {rank} {lack}" for rank, lack in enumerate(ranks.collect(lack_for_compiling(ranks.device))) if lack]
    if lacks and asked is True:
        raise UserError(f"train.compile=true cannot work: {lacks[0]}, or set train.compile=false.")
    if lacks:
        ranks.say(f"Training without torch.compile, which is slower: {lacks[0]}.")
    return not lacks


def lack_for_compiling(device: torch.device) -> str | None:
    """Triton builds a C module to launch its kernels, and the CPU's kernels are C++ modules."""
    if device.type == "cuda" and not find_spec("triton"):
        return "has no Triton. Install the PyTorch build that brings it"
    variable, language, usual = ("CC", "c", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", "c++", ["g++"])
    names = [os.environ[variable]] if variable in os.environ else usual
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return f"finds no {names[0]}. Install it, or name a {language.upper()} compiler in the variable {variable}"
    trial = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-x", language, "-"]
    if subprocess.run(trial, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"cannot compile Python.h with {compiler}. Install Python's headers (python3-dev on Debian)"
    return None


def _has_strided_depthwise_convolution(backbone: nn.Module) -> bool:
    """On a CPU, its backward pass takes tens of times as long in bf16, which outweighs all that the rest gains."""
    convolutions = (layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    return any(layer.groups == layer.in_channels > 1 and max(layer.stride) > 1 for layer in convolutions)
