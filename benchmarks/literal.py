"""PivotAlign's step as the supplement prints it: dense matrices, boolean indexing and counters.

The tests use it in float64 as the reference, and the benchmarks in float32 as the baseline.
"""

from collections import Counter

import torch
from torch.nn.functional import one_hot


def sinkhorn(kernel, row_mass, column_mass, iterations):
    columns = torch.ones_like(column_mass)
    for _ in range(iterations):
        rows = row_mass / (kernel @ columns)
        columns = column_mass / (rows @ kernel)
    return rows[:, None] * kernel * columns


def flat_pivots(pivots):
    classes, per_class, _ = pivots.shape
    return pivots.flatten(0, 1), torch.arange(classes, device=pivots.device).repeat_interleave(per_class)


def cluster_labels(z, z_bank, pivots, prior, temperature, power, iterations):
    """Algorithm 3."""
    vectors, pivot_labels = flat_pivots(pivots)
    sample = torch.cat([z, z_bank])
    weight = (sample @ vectors.T / temperature).softmax(1)
    by_class = weight @ one_hot(pivot_labels).to(z.dtype)
    plan = sinkhorn(by_class**power, z.new_full((len(sample),), 1 / len(sample)), prior, iterations)[: len(z)]
    return plan / plan.sum(1, keepdim=True)


def transport_problem(sample, labels, pivots):
    """Algorithm 2's affinities and marginals, over the classes that have a confident row."""
    vectors, pivot_labels = flat_pivots(pivots)
    count = Counter(labels.tolist())
    kept = torch.isin(pivot_labels, labels)
    label_mask = labels[:, None] == pivot_labels[kept]
    affinity = (sample @ vectors[kept].T) * label_mask
    row_mass = sample.new_tensor([1 / (len(count) * count[label]) for label in labels.tolist()])
    return affinity, row_mass, sample.new_full((affinity.shape[1],), 1 / affinity.shape[1]), label_mask


def own_class_shares(plan, label_mask):
    plan = plan * label_mask
    return (plan / plan.sum(1, keepdim=True))[label_mask].view(len(plan), -1)


def pivot_assignment(sample, labels, pivots, epsilon, iterations, strict=False):
    """Algorithm 2, for confident rows: [rows, K]."""
    affinity, row_mass, column_mass, label_mask = transport_problem(sample, labels, pivots)
    kernel = (affinity / epsilon).exp()
    plan = sinkhorn(kernel * label_mask if strict else kernel, row_mass, column_mass, iterations)
    return own_class_shares(plan, label_mask)


def unlabelled_losses(probabilities, z1, z2, pivots, bank, prior, config):
    """Steps 2 to 5, 7 and 8 of docs/method.md, from aligned probabilities and a full bank."""
    z_bank, labels_bank, mask_bank = bank["embedding"], bank["label"], bank["confident"]
    t, per_class = config.temperature, pivots.shape[1]
    with torch.no_grad():
        clusters = cluster_labels(z1, z_bank, pivots, prior, t, config.cluster_power, config.sinkhorn_iterations)
        confidence, labels = (config.alpha * probabilities + (1 - config.alpha) * clusters).max(1)
        mask = confidence >= config.threshold
        assigned = pivot_assignment(
            torch.cat([z1[mask], z_bank[mask_bank]]),
            torch.cat([labels[mask], labels_bank[mask_bank]]),
            pivots,
            config.epsilon,
            config.sinkhorn_iterations,
            config.assignment == "strict",
        )
        assign, assign_bank = z1.new_zeros(len(z1), per_class), z1.new_zeros(len(z_bank), per_class)
        assign[mask], assign_bank[mask_bank] = assigned[: mask.sum()], assigned[mask.sum() :]
        same_class = (labels[:, None] == labels_bank) & mask[:, None] & mask_bank
        weight = (config.beta + (1 - config.beta) * assign @ assign_bank.T) * same_class
        weight = torch.cat([weight.sum(1, keepdim=True).clamp_min(1), weight], dim=1)
        weight /= weight.sum(1, keepdim=True)
    log_shares = (z2 @ pivots.flatten(0, 1).T / t).log_softmax(1).view(len(z1), -1, per_class)
    loss_p = -(log_shares[torch.arange(len(z1)), labels] * assign).sum(1)
    similarities = torch.cat([(z2 * z1).sum(1, keepdim=True), z2 @ z_bank.T], dim=1) / t
    loss_c = -(similarities.log_softmax(1) * weight).sum(1).mean()
    return {"labels": labels, "mask": mask, "loss_p_rows": loss_p, "loss_c": loss_c}
