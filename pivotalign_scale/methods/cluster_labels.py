"""Algorithm 3: class probabilities from the pivots, Sinkhorn-scaled to the class prior."""

from torch import Tensor

from pivotalign_scale.distributed import Ranks

# Together these floors keep every product and sum inside float32, at any temperature and power.
KERNEL_FLOOR = 1e-20
SCALING_FLOOR = 1e-12
SIMILARITIES_PER_CHUNK = {"cpu": 2**20, "cuda": 2**26}


def class_kernel(embeddings: Tensor, pivots: Tensor, temperature: float, power: float = 1.0) -> Tensor:
    """[rows, classes]: the softmax over all pivots, summed per class, to `power`. A row's scale is arbitrary."""
    classes, per_class, _ = pivots.shape
    # With one pivot of every class side by side, the sum per class adds whole contiguous runs.
    keys = (pivots.transpose(0, 1).flatten(0, 1) / temperature).to(embeddings.dtype)
    kernel = pivots.new_empty(len(embeddings), classes)
    count = max(1, SIMILARITIES_PER_CHUNK.get(pivots.device.type, 2**26) // len(keys))
    for start in range(0, len(embeddings), count):
        shares = (embeddings[start : start + count] @ keys.T).softmax(1, dtype=pivots.dtype)
        shares = shares.view(-1, per_class, classes).sum(1)
        if power != 1:
            shares = (shares / shares.amax(1, keepdim=True)) ** power
        kernel[start : start + count] = shares.clamp_min(KERNEL_FLOOR)
    return kernel


def scale_columns(
    kernel: Tensor,
    present: Tensor,
    prior: Tensor,
    scaling: Tensor,
    iterations: int,
    ranks: Ranks,
    firmness: Tensor | float = 1.0,
) -> Tensor:
    """Sinkhorn's column scaling for equal `present` rows and `prior` columns, starting from `scaling`.

    Each rank passes only its own rows: the ranks share the work, and exchange one number a class an iteration.
    A `firmness` under 1 only draws the columns towards the prior, as in unbalanced transport (Chizat et al., 2018).
    """
    for _ in range(iterations):
        scaling = scaling_for(prior, column_sums(kernel, present, scaling, ranks), firmness)
    return scaling


def column_sums(kernel: Tensor, row_mass: Tensor, scaling: Tensor, ranks: Ranks) -> Tensor:
    return ranks.sum((row_mass / (kernel @ scaling)) @ kernel)


def scaling_for(prior: Tensor, sums: Tensor, firmness: Tensor | float) -> Tensor:
    scaling = (prior / sums) ** firmness
    return (scaling / scaling.max()).clamp_min(SCALING_FLOOR)


def cluster_labels(kernel: Tensor, scaling: Tensor) -> Tensor:
    plan = kernel * scaling
    return plan / plan.sum(1, keepdim=True)
