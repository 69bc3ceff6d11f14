"""The network: an `Encoder` from images to features, and `Heads` from features to classes, embeddings and pivots."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from pivotalign_scale.errors import UserError
from pivotalign_scale.models.anchor import Anchor
from pivotalign_scale.models.backbone import create_backbone
from pivotalign_scale.models.spec import NetworkSpec

# Only a pivot's direction is used, and a short vector turns fast. So the pivots first move to the data, rather than
# the data to wherever they began; each update lengthens them, and they settle.
STARTING_PIVOT_LENGTH = 0.1
# A sum starts empty, but for enough to tell a class's pivots apart.
STARTING_SUM_LENGTH = 1e-6
# Brings cosines to the range of a trained classifier's logits.
VOTE_SCALE = 10
# The deviation of the centre's window, as a share of the side.
CENTRE_WIDTH = 0.15

Tensors = dict[str, Tensor]
ExtraHeads = Callable[[int], dict[str, nn.Module]]


class Outputs(NamedTuple):
    logits: Tensor
    """[images, classes]"""
    embedding: Tensor
    """[images, D], of unit length."""
    pivots: Tensor
    """[classes, K, D], of unit length. Sharded parameters are whole only inside `forward`, so it returns them."""
    extra: Tensors = {}  # noqa: RUF012
    """From the method's own heads, by name. Pivots that are sums add `with_pivots`, the logits with their vote."""
    pivot_sums: Tensor | None = None
    """[classes, K, D + 1], if the pivots are sums."""

    def detach(self) -> Outputs:
        extra = {name: rows.detach() for name, rows in self.extra.items()}
        return Outputs(self.logits.detach(), self.embedding.detach(), self.pivots.detach(), extra)

    def split(self, sizes: list[int]) -> list[Outputs]:
        parts = zip(*(rows.split(sizes) for rows in (self.logits, self.embedding, *self.extra.values())), strict=True)
        return [
            self._replace(logits=logits, embedding=embedding, extra=dict(zip(self.extra, extra, strict=True)))
            for logits, embedding, *extra in parts
        ]

    @staticmethod
    def cat(parts: list[Outputs]) -> Outputs:
        if len(parts) == 1:
            return parts[0]
        logits, embeddings, _, extras, _ = zip(*parts, strict=True)
        extra = {name: torch.cat([one[name] for one in extras]) for name in extras[0]}
        return parts[0]._replace(logits=torch.cat(logits), embedding=torch.cat(embeddings), extra=extra)

    def nearest_pivot(self) -> Tensor:
        """Among the predicted class's pivots."""
        return (self.pivots[self.logits.argmax(1)] * self.embedding[:, None]).sum(2).argmax(1)


class Encoder(nn.Module):
    """From images as 0 to 255, [n, 1 or 3, size, size], to features, [n, width]."""

    scale: Tensor
    shift: Tensor

    def __init__(self, spec: NetworkSpec, pretrained: bool | str = False, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.spec, self.dtype = spec, dtype
        mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (spec.preprocessing.mean, spec.preprocessing.std))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.backbone, self.loaded = create_backbone(spec, pretrained)
        self.others = nn.ModuleList(Encoder(other, bool(pretrained), dtype) for other in spec.others)
        self.memory_format = torch.channels_last
        try:
            self.part_widths = self._trial()
        except UserError:  # The faster layout breaks a backbone that calls `view` on its maps.
            self.memory_format = torch.contiguous_format
            self.part_widths = self._trial()
        self.width = sum(self.part_widths)
        self.whitened_width = min(self.width, spec.axes or self.width)
        self.whitening = None
        if spec.whitened or spec.axes:
            self.whitening = nn.Linear(self.width, self.whitened_width, bias=bool(spec.axes))
        if spec.frozen:
            self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        parts = self._parts(images)
        # Layers and backbones differ a hundredfold in scale.
        return torch.cat([layer_norm(part.float(), part.shape[1:]) for part in parts], 1) if parts[1:] else parts[0]

    def whiten(self, features: Tensor) -> Tensor:
        """Apart from `forward`, as it is fitted to a pool, and stored features serve any."""
        return features if self.whitening is None else self.whitening(features.float())

    def _parts(self, images: Tensor) -> list[Tensor]:
        pixels = torch.addcmul(self.shift, images.float(), self.scale).contiguous(memory_format=self.memory_format)
        with _autocast(images, self.dtype):
            parts = self._layers(pixels) if self.spec.layers else [self.backbone(pixels)]
        return parts + [other(images) for other in self.others]

    def _layers(self, pixels: Tensor) -> list[Tensor]:
        backbone: Any = self.backbone
        last, maps = backbone.forward_intermediates(pixels, indices=self.spec.layers, norm=True, output_fmt="NCHW")
        centres = map(_centre_mean, maps) if self.spec.centre_pool else ()
        return [backbone.forward_head(last), *(one.mean((2, 3)) for one in maps), *centres]

    @torch.no_grad()
    def _trial(self) -> list[int]:
        """Counts each part's features, and finds an input that the backbone cannot take before training does."""
        name, size, layers = self.spec.backbone, self.spec.preprocessing.size, self.spec.layers
        dtype, self.dtype = self.dtype, torch.float32
        try:
            parts = self.eval()._parts(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, AttributeError, IndexError) as error:
            given = f"views.size={size}" + (f" with model.layers={layers}" if layers else "")
            raise UserError(f"{name} cannot take {given}: {error}") from error
        finally:
            self.dtype = dtype
        if not all(isinstance(part, Tensor) and part.ndim == 2 for part in parts):
            raise UserError(f"model.backbone={name} must return one tensor, [images, features]. Pool its output.")
        self.train()
        return [part.shape[1] for part in parts]


class Neck(nn.Module):
    """The one hidden layer that the classifier gets on top of a frozen encoder."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(1))
        self.hidden = nn.Linear(features, width)

    def standardise_for(self, features: Tensor) -> None:
        """One learning rate has to suit every backbone's scale."""
        self.centre.copy_(features.mean(0))
        self.spread.copy_((features - self.centre).std().clamp_min(1e-6))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised features, and the hidden layer."""
        features = (features - self.centre) / self.spread
        return features, self.hidden(features).relu()


class Heads(nn.Module):
    def __init__(self, spec: NetworkSpec, features: int, dtype: torch.dtype, extra: ExtraHeads | None = None) -> None:
        super().__init__()
        self.spec, self.dtype = spec, dtype
        self.neck = Neck(features, spec.frozen_width) if spec.frozen_width else None
        width = spec.frozen_width or features
        self.classifier = nn.Linear(width, len(spec.classes))
        self.projector = nn.Sequential()
        if spec.embedding:
            inputs = features if spec.pivots_per_class else width
            hidden = [nn.Linear(inputs, inputs), nn.ReLU()] if spec.projector == "mlp" else []
            self.projector = nn.Sequential(*hidden, nn.Linear(inputs, spec.embedding))
        length, size = STARTING_PIVOT_LENGTH, spec.embedding
        if spec.sums_pivots:
            length, size = STARTING_SUM_LENGTH, features + 1
        directions = normalize(torch.randn(len(spec.classes), spec.pivots_per_class, size), dim=-1)
        self.pivots = nn.Parameter(length * directions) if spec.pivots_per_class else None
        self.extra = nn.ModuleDict(extra(width) if extra else {})
        self.anchor = Anchor(features, len(spec.classes), spec.pivot_vote) if spec.axes else None
        if spec.axes:  # The classifier only adds to it.
            nn.init.zeros_(self.classifier.weight)
            nn.init.zeros_(self.classifier.bias)

    def forward(self, features: Tensor) -> Outputs:
        directions = features = features if self.anchor is None else normalize(features.float())
        with _autocast(features, self.dtype):
            features, hidden = (features, features) if self.neck is None else self.neck(features)
            # A neck learns to discard what differs within a class, so the pivots look at what comes before it.
            projected = self.projector(hidden if self.pivots is None else features)
            extra = {name: head(hidden).float() for name, head in self.extra.items()}
        logits = self.classifier(hidden.float())
        if self.anchor is not None:
            logits = logits + self.anchor(directions)
            if self.spec.sums_pivots:
                return self._with_sums(logits, directions, extra)
        embedding = normalize(projected.float(), dim=1)
        no_pivots = embedding.new_zeros(len(self.spec.classes), 0, embedding.shape[1])
        pivots = no_pivots if self.pivots is None else self.unit_pivots()
        if self.spec.pivot_vote and not self.training:
            nearest = torch.einsum("nd,ckd->nck", embedding, pivots).amax(2)
            logits = logits + self.spec.pivot_vote * (VOTE_SCALE * nearest - logits)
        return Outputs(logits, embedding, pivots, extra)

    def unit_pivots(self) -> Tensor:
        assert self.pivots is not None
        return normalize(self.pivots[..., :-1] if self.spec.sums_pivots else self.pivots, dim=-1)

    def trusting(self, trust: float) -> Heads:
        """A copy in which the pivots keep this much of their vote."""
        copied = copy.deepcopy(self)
        assert copied.anchor is not None
        copied.anchor.vote_share = trust * copied.anchor.vote_share
        return copied

    def _with_sums(self, logits: Tensor, embedding: Tensor, extra: Tensors) -> Outputs:
        """Training sees the logits without the vote, so the classifier stays a model of the labels alone."""
        assert self.anchor is not None and self.pivots is not None
        vote = self.anchor.vote(embedding, self.pivots.detach())
        voted = logits + self.anchor.vote_share * (vote - logits)
        extra = extra | {"with_pivots": voted.detach()}
        # A copy, as a sharded back end takes the parameter's memory back after `forward`.
        return Outputs(logits if self.training else voted, embedding, self.unit_pivots(), extra, self.pivots.clone())


class Network(nn.Module):
    """Its `state_dict` names a tensor as the encoder or the heads do, so the name does not depend on what trains."""

    def __init__(self, encoder: Encoder, heads: Heads) -> None:
        super().__init__()
        self.spec, self.encoder, self.heads = encoder.spec, encoder, heads
        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_from_stored_names)

    @staticmethod
    def build(
        spec: NetworkSpec,
        pretrained: bool | str = False,
        dtype: torch.dtype = torch.float32,
        extra: ExtraHeads | None = None,
    ) -> Network:
        encoder = Encoder(spec, pretrained, dtype)
        return Network(encoder, Heads(spec, encoder.whitened_width, dtype, extra))

    def forward(self, images: Tensor) -> Outputs:
        return self.from_features(self.encoder(images))

    def from_features(self, features: Tensor) -> Outputs:
        return self.heads(self.encoder.whiten(features))

    def trained_part(self) -> nn.Module:
        return self.heads if self.spec.frozen else self


def to_device[Model: nn.Module](model: Model, device: torch.device) -> Model:
    """With its convolutions' weights in its encoder's layout. Buffers keep theirs, as statistics are viewed flat."""
    for module in model.to(device).modules():
        for weights in module.backbone.parameters() if isinstance(module, Encoder) else ():
            if weights.ndim == 4:
                weights.data = weights.data.to(memory_format=module.memory_format)  # type: ignore[call-overload]
    return model


def stored_name(name: str) -> str:
    return name.removeprefix("encoder.").removeprefix("heads.")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The pivots come first. The gradient's norm is summed in this order, so a seed's weights depend on it."""
    named = sorted(model.named_parameters(), key=lambda item: stored_name(item[0]) != "pivots")
    return {stored_name(name): weights for name, weights in named if weights.requires_grad}


def statistics(model: nn.Module) -> list[Tensor]:
    """The buffers that training may change, such as BatchNorm's. Each rank has its own."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return [buffer for buffer in model.buffers() if id(buffer) in saved and buffer.is_floating_point()]


def _to_stored_names(_network: Network, state: Tensors, prefix: str, *_: Any) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        state[prefix + stored_name(name.removeprefix(prefix))] = state.pop(name)


def _from_stored_names(network: Network, state: Tensors, prefix: str, *_: Any) -> None:
    for part, module in network.named_children():
        for name in module.state_dict():
            if prefix + name in state:
                state[f"{prefix}{part}.{name}"] = state.pop(prefix + name)


def _centre_mean(maps: Tensor) -> Tensor:
    """Under a Gaussian window. What a picture is of tends to be in its middle, and a plain mean drowns that."""
    offsets = ((torch.arange(size, device=maps.device) + 0.5) / size - 0.5 for size in maps.shape[2:])
    down, across = (((one / CENTRE_WIDTH).square() / -2).softmax(0) for one in offsets)
    return (maps * (down[:, None] * across)).sum((2, 3))


def _autocast(inputs: Tensor, dtype: torch.dtype) -> torch.autocast:
    # Here, not in the back ends: their own mixed precision casts the weights, which breaks BatchNorm.
    mixed = dtype != torch.float32
    return torch.autocast(inputs.device.type, dtype if mixed else None, enabled=mixed)
