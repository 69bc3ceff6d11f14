"""The method alone, forward and backward, against the literal pseudo-code.

    python -m benchmarks.method

1,000 classes, 3,000 pivots, 65,536 bank rows of 128 numbers, and a batch of 64 + 320 images (704 views).
`literal` and `ours` do the same work, 20 iterations on the whole bank, and `speed_up` compares those two. `sliced` is
the ImageNet recipes' approximation, which takes a sixteenth of the bank a step; `errors` shows how far it strays.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from benchmarks import literal
from benchmarks.timing import apart, seconds_each, spread
from pivotalign_scale.config import Config, MethodConfig, Resolved
from pivotalign_scale.config.recipes import load_config, with_values
from pivotalign_scale.data.loader import Batch
from pivotalign_scale.devices import compiled, peak_memory_gb, tune_allocator, tuned_for
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.methods import find_method, method_settings
from pivotalign_scale.methods.base import DataInfo, Method
from pivotalign_scale.models import Outputs, Tensors

# How far each pivot moves in a step while the errors are measured, as a share of its length.
PIVOT_DRIFT = 0.01
WHOLE_BANK = ["method.sinkhorn_iterations=20", "method.cluster_slices=1"]


def method_alone(config: Config, data: DataInfo, ranks: Ranks) -> Any:
    """With no images or network. `config` must give `views.size`, `train.steps` and `train.precision`."""
    kind = find_method(config)
    own = method_settings(kind, config, kind.auto(config, data)).model_dump(mode="json")
    settings = config.model_copy(update={"method": MethodConfig(name=config.method.name, **own)})
    unused = {"train.backend": "ddp", "train.compile": False, "model.layers": [], "model.pivot_vote": 0}
    resolved = with_values(settings, unused, Resolved)
    return kind(resolved, data, ranks).to(ranks.device)


def total_loss(method: Method, losses: Tensors) -> Tensor:
    weights = method.loss_weights()
    return torch.stack([weights.get(name, 1.0) * loss for name, loss in losses.items()]).sum()


class Problem:
    """Noisy embeddings round their pivots, and a full bank, 70% of it confident."""

    def __init__(self, classes: int, bank: int, batch: int, overrides: list[str]) -> None:
        torch.manual_seed(0)
        self.ranks, self.classes, self.batch = Ranks.join(), classes, batch
        settings = [f"method.bank_size={bank}", f"train={{batch_size: {batch}, unlabelled_ratio: 5}}", *overrides]
        settings += ["method={align: true, temperature: 0.1, use_known_labels: false}"]
        settings += [f"train.precision={self.ranks.fastest_precision()}"]
        data = DataInfo(classes, bank, bank, np.arange(classes), np.arange(classes))
        self.method = method_alone(load_config("imagenet_10pct", settings), data, self.ranks)
        centres = normalize(torch.randn(classes, 1, 128), dim=-1) + 0.05 * torch.randn(classes, 3, 128)
        self.pivots = normalize(centres, dim=-1).to(self.ranks.device).requires_grad_()
        held = self.method.bank
        labels, embeddings = self.sample(held.label.numel())
        held.embedding.copy_(embeddings.view_as(held.embedding))
        held.label.copy_(labels.view_as(held.label))
        held.confident.copy_(torch.rand(held.label.shape) < 0.7)
        held.filled.fill_(True)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        device = self.ranks.device
        pivot = torch.randint(3 * self.classes, (count,), device=device)
        noise = 0.07 * torch.randn(count, 128, device=device)
        return pivot // 3, normalize(self.pivots.detach().flatten(0, 1)[pivot] + noise)

    def outputs(self, count: int) -> tuple[Tensor, Outputs]:
        labels, embeddings = self.sample(count)
        logits = 12.0 * one_hot(labels, self.classes)
        return labels, Outputs(logits.requires_grad_(), embeddings.requires_grad_(), self.pivots)

    def batch_of(self, labels: Tensor) -> Batch:
        return Batch({}, labels, labels, labels.repeat(5))

    def step(self, side: str) -> Callable[..., Any]:
        method, (labels, labelled), (_, strong) = self.method, self.outputs(self.batch), self.outputs(5 * self.batch)
        weak, accepted = strong.detach(), torch.tensor(True, device=self.ranks.device)
        batch = self.batch_of(labels)
        make_targets = compiled(method.targets) if weak.logits.is_cuda else method.targets

        def ours(step: int = 0) -> None:
            targets = make_targets(weak, batch, method.start_gather()())
            total_loss(method, method.losses({"labelled": labelled, "strong": strong}, batch, targets)).backward()
            method.commit(step, targets, labelled.detach(), batch, accepted)

        def printed() -> None:
            inputs = weak.logits.softmax(1), weak.embedding, strong.embedding, self.pivots, method.start_gather()()
            losses = literal.unlabelled_losses(*inputs, method.alignment.fixed_prior, method.settings)
            (losses["loss_p_rows"].mean() + losses["loss_c"]).backward()

        return ours if side == "ours" else printed


def one_side(side: str, overrides: list[str], classes: int, bank: int, batch: int, rounds: int) -> dict[str, Any]:
    ranks = Ranks.join()
    device = ranks.device
    tune_allocator()
    before = peak_memory_gb(device)
    with tuned_for(device, ranks.fastest_precision()):
        times = seconds_each(Problem(classes, bank, batch, overrides).step(side), device, rounds)
    return {"seconds": spread(times[1:]), "peak_memory_gb": peak_memory_gb(device) - before}


def errors(classes: int, bank: int, batch: int, steps: int = 100) -> dict[str, dict[str, float]]:
    """Mean L1 distance from the converged results, on a new batch after `steps` steps in which the pivots drift."""
    problem = Problem(classes, bank, batch, [])
    for step in range(steps):
        problem.step("ours")(step)
        drift = PIVOT_DRIFT * normalize(torch.randn_like(problem.pivots), dim=-1)
        problem.pivots.data = normalize(problem.pivots.data + drift, dim=-1)
    method, weak = problem.method, problem.outputs(5 * batch)[1].detach()
    ids = problem.batch_of(problem.sample(batch)[0])

    def results(**settings: int) -> dict[str, Tensor]:
        method.settings = method.settings.model_copy(update=settings)
        targets = method.targets(weak, ids, method.start_gather()())
        return {"assignments": targets.per_image["assignments"], "cluster_labels": targets.per_image["clusters"]}

    found = {"sliced": results()}
    method.slices = None
    method.potentials.zero_()
    method.scaling.fill_(1)
    found["20_cold"] = results(sinkhorn_iterations=20, cluster_slices=1)
    converged = results(sinkhorn_iterations=300)
    return {
        side: {name: (values - converged[name]).abs().sum(1).mean().item() for name, values in parts.items()}
        for side, parts in found.items()
    }


def measure(classes: int = 1000, bank: int = 65536, batch: int = 64, rounds: int = 7) -> dict[str, Any]:
    size = {"classes": classes, "bank": bank, "batch": batch}
    sides = {"literal": ("literal", WHOLE_BANK), "ours": ("ours", WHOLE_BANK), "sliced": ("ours", [])}
    results = {
        name: apart("benchmarks.method:one_side", side=side, overrides=overrides, rounds=rounds, **size)
        for name, (side, overrides) in sides.items()
    }
    ours, printed = results["ours"], results["literal"]
    ours["speed_up"] = printed["seconds"]["median"] / ours["seconds"]["median"]
    ours["memory_share"] = ours["peak_memory_gb"] / printed["peak_memory_gb"]
    return results | {"errors": apart("benchmarks.method:errors", **size)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--bank", type=int, default=65536)
    parser.add_argument("--batch", type=int, default=64, help="labelled images; there are five unlabelled for each")
    parser.add_argument("--only-ours", action="store_true", help="time only `sliced`, to set beside a backbone's step")
    arguments = parser.parse_args()
    size = arguments.classes, arguments.bank, arguments.batch
    print(json.dumps(one_side("ours", [], *size, rounds=9) if arguments.only_ours else measure(*size), indent=2))


if __name__ == "__main__":
    main()
