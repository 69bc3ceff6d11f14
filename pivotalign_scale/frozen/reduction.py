"""From a frozen encoder's many features to a few: the labels weigh its layers, and the pool gives the axes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pivotalign_scale.models.anchor import LABEL_RIDGE

# The weights are a handful of numbers, which this many labels settle. The work is cubic in it.
MOST_LABELS, LEAST_PER_CLASS = 400, 4
# A kernel's constant, which lets the classes have any shares.
INTERCEPT = 0.3


def reduction(pool: Tensor, labelled: Tensor, labels: Tensor, widths: list[int], axes: int) -> tuple[Tensor, Tensor]:
    """The weight, [axes, F], and the bias of a linear map. `widths` divide the F features into the encoder's parts.

    `pool` is a sample, and is overwritten.
    """
    centre, spread = pool.mean(0), pool.std(0, correction=0)
    counts = torch.tensor(widths)
    # The floor keeps a feature that is almost constant in the pool from becoming loud in a new image.
    floors = torch.stack([part.mean() for part in spread.split(widths)]).clamp_min(1e-6) / 10
    scale = 1 / spread.maximum(floors.repeat_interleave(counts)) / counts.sqrt().repeat_interleave(counts)
    scale *= part_weights(((labelled - centre) * scale).split(widths, 1), labels).sqrt().repeat_interleave(counts)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        found = torch.svd_lowrank(pool.sub_(centre).mul_(scale), min(axes, len(pool)))[2].T
    weight = torch.zeros(axes, len(scale))
    weight[: len(found)] = found * scale
    return weight, -weight @ centre


def enough_labels(labels: np.ndarray, most: int = MOST_LABELS) -> np.ndarray:
    """Places in `labels`: a few of each class, or of some classes if there are many."""
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    place_in_class = np.arange(len(order)) - labels[order].searchsorted(labels[order])
    each = max(LEAST_PER_CLASS, most // (labels.max() + 1))
    return np.sort(order[place_in_class < each][:most])


@torch.enable_grad()
def part_weights(parts: tuple[Tensor, ...], labels: Tensor) -> Tensor:
    """The shares that make the labels likeliest under a Gaussian process, drawn towards equal ones.

    Early layers tell textures and signs apart, late ones objects, and each kind only adds noise to the other's task.
    """
    from scipy.optimize import minimize  # Slow to import, and predicting does not need it.

    if len(parts) == 1:
        return torch.ones(1)
    kernels = torch.stack([part @ part.T for part in parts]).double()
    wanted = one_hot(labels.unique(return_inverse=True)[1]).double()
    wanted -= wanted.mean(0)
    images, classes = wanted.shape

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        logarithms = torch.tensor(values, requires_grad=True)
        kernel = torch.einsum("p,pij->ij", logarithms.softmax(0), kernels)
        lengths = (kernel.diag() + 1e-12).sqrt()
        root = torch.linalg.cholesky(kernel / lengths / lengths[:, None] + LABEL_RIDGE * torch.eye(images) + INTERCEPT)
        misfit = images / 2 * (wanted * torch.cholesky_solve(wanted, root)).sum().log()
        total = (classes - 1) * (misfit + root.diag().log().sum()) + logarithms.square().sum() / 2
        return total.item(), torch.autograd.grad(total, logarithms)[0].numpy()

    best = minimize(cost, np.zeros(len(parts)), jac=True, method="L-BFGS-B", tol=1e-5).x
    return torch.from_numpy(best).softmax(0).float()
