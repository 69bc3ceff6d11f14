"""The method's numerics, against the literal pseudo-code in float64 and against POT."""

import numpy as np
import ot
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, normalize

from benchmarks import literal
from benchmarks.method import total_loss
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.methods import METHODS
from pivotalign_scale.methods.sinkhorn import (
    assign,
    class_kernel,
    cluster_labels,
    own_similarities,
    scale_columns,
    solve_potentials,
)
from pivotalign_scale.models import Outputs
from tests.methods import YES, batch_of, make_method, random_outputs, take_step, targets_of, unit

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
SEMI_SUPERVISED = [name for name, kind in METHODS.items() if "weak" in kind.views]


def our_assignment(z, labels, confident, pivots, epsilon, iterations, strict=False):
    affinity = own_similarities(z, labels, pivots) / epsilon
    start = pivots.new_zeros(pivots.shape[:2])
    return assign(affinity, labels, solve_potentials(affinity, labels, confident, start, iterations, strict=strict))


@quick
@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 4), st.integers(1, 20), st.booleans())
def test_algorithm_2_equals_the_dense_form(seed, classes, per_class, iterations, strict):
    torch.manual_seed(seed)
    z, labels, pivots = unit(30, 8), torch.randint(classes, (30,)), unit(classes, per_class, 8)
    confident = torch.rand(30) < 0.5
    ours = our_assignment(z, labels, confident, pivots, 0.05, iterations, strict)[confident]
    dense = literal.pivot_assignment(z[confident], labels[confident], pivots, 0.05, iterations, strict)
    torch.testing.assert_close(ours, dense, atol=1e-10, rtol=0)


@quick
@given(st.integers(0, 10**6), st.integers(2, 12), st.sampled_from([1.0, 5.0]), st.integers(1, 20))
def test_algorithm_3_equals_the_dense_form(seed, classes, power, iterations):
    torch.manual_seed(seed)
    z, pivots, prior = unit(40, 8), unit(classes, 3, 8), torch.rand(classes).double().softmax(0)
    present = torch.arange(40) < 30
    kernel = class_kernel(z, pivots, 0.2, power)
    ours = cluster_labels(
        kernel[:10], scale_columns(kernel, present, prior, torch.ones_like(prior), iterations, Ranks())
    )
    dense = literal.cluster_labels(z[:10], z[10:30], pivots, prior, 0.2, power, iterations)
    torch.testing.assert_close(ours, dense, atol=1e-10, rtol=0)


@quick
@given(st.integers(0, 10**6), st.integers(2, 20))
def test_slices_settle_on_the_whole_banks_cluster_labels(seed, slices):
    """With 12 rows a lane, some of these counts leave a short slice, and some an empty one."""
    torch.manual_seed(seed)
    whole = make_method(5, bank_size=48, class_prior=[1, 2, 3, 4, 5], sinkhorn_iterations=200).double()
    sliced = make_method(5, bank_size=48, class_prior=[1, 2, 3, 4, 5], cluster_slices=slices).double()
    for step in range(2):  # A third of the bank stays unfilled.
        take_step(whole, step, *random_outputs(5, dtype=torch.float64))
    bank, (_, weak, labels) = whole.start_gather()(), random_outputs(5, dtype=torch.float64)
    batch = batch_of(labels, weak)
    for _ in range(20 * slices):
        targets = sliced.targets(weak, batch, bank)
        for name in ("scaling", "slices.sums", "slices.turn"):
            sliced.get_buffer(name).copy_(targets.state[name])
    expected = whole.targets(weak, batch, bank).per_image["clusters"]
    torch.testing.assert_close(targets.per_image["clusters"], expected, atol=1e-4, rtol=0)


def test_converged_plans_equal_pots():
    torch.manual_seed(0)
    z, labels, pivots = unit(200, 8), torch.randint(4, (200,)), unit(5, 3, 8)
    affinity, row_mass, column_mass, label_mask = literal.transport_problem(z, labels, pivots)
    plan = ot.sinkhorn(row_mass, column_mass, -affinity, 0.2, numItermax=10_000, stopThr=1e-14)
    ours = our_assignment(z, labels, torch.ones(200, dtype=torch.bool), pivots, 0.2, 1000)
    torch.testing.assert_close(ours, literal.own_class_shares(plan, label_mask), atol=1e-8, rtol=0)

    kernel, prior = class_kernel(z, pivots, 0.2), torch.arange(1, 6).double() / 15
    plan = ot.sinkhorn(torch.ones(200).double() / 200, prior, -kernel.log(), 1.0, stopThr=1e-14)
    ours = cluster_labels(kernel, scale_columns(kernel, torch.ones(200), prior, prior, 300, Ranks()))
    torch.testing.assert_close(ours, 200 * plan, atol=1e-8, rtol=0)


@pytest.mark.parametrize("assignment", ["printed", "strict"])
def test_the_whole_step_and_its_gradients_equal_the_dense_form(assignment):
    torch.manual_seed(0)
    method = make_method(5, bank_size=48, threshold=0.7, assignment=assignment, sinkhorn_iterations=5).double()
    for step in range(4):
        take_step(method, step, *random_outputs(5, dtype=torch.float64))
    method.scaling.fill_(1)
    method.potentials.zero_()
    outputs, weak, labels = random_outputs(5, dtype=torch.float64)
    strong = outputs["strong"]
    weak = weak._replace(pivots=strong.pivots.detach())
    targets, losses = take_step(method, 4, outputs, weak, labels, accepted=None)
    aligned = method.alignment(weak.logits)
    dense = literal.unlabelled_losses(
        aligned.probabilities,
        weak.embedding,
        strong.embedding,
        strong.pivots,
        method.start_gather()(),
        aligned.prior,
        method.settings,
    )

    assert 0 < targets.mask.sum() < len(targets.mask)
    assert torch.equal(targets.mask, dense["mask"]) and torch.equal(targets.labels, dense["labels"])
    torch.testing.assert_close(losses["loss_c"], dense["loss_c"])
    torch.testing.assert_close(
        losses["loss_u"], (cross_entropy(strong.logits, dense["labels"], reduction="none") * dense["mask"]).mean()
    )
    for ours, theirs in [(losses["loss_c"], dense["loss_c"]), (losses["loss_p"], dense["loss_p_rows"].mean())]:
        torch.testing.assert_close(*(torch.autograd.grad(loss, strong.embedding)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize("name", SEMI_SUPERVISED)
@pytest.mark.parametrize("sharpness", [0.0, 1000.0])
@pytest.mark.parametrize(
    "extreme",
    [
        {},
        {"epsilon": 0.001, "temperature": 0.01, "cluster_power": 1000},
        {"temperature": 0.01, "cluster_power": 1000, "cluster_slices": 4, "class_prior": "auto"},
        {"own_key": False, "labelled_rows": False, "confidence_ema": 0, "bank_ema": 0, "use_known_labels": True},
    ],
)
def test_empty_classes_and_no_confident_rows_give_finite_losses(name, sharpness, extreme):
    torch.manual_seed(0)
    method = make_method(100, name=name, bank_size=64, **extreme)
    for step in range(6):
        outputs, weak, labels = random_outputs(100, sharpness=sharpness)
        targets, losses = take_step(method, step, outputs, weak, labels)
        total_loss(method, losses).backward()
        if not sharpness and "threshold" in dict(method.settings).keys() - method.settings.unused():
            assert not method.without_known_labels(targets, batch_of(labels, weak)).mask.any()
        gradients = [tensor.grad for output in outputs.values() for tensor in output[:3] if tensor.grad is not None]
        assert all(tensor.isfinite().all() for tensor in [*losses.values(), *gradients, *method.buffers()])


@pytest.mark.parametrize("name", ["pivotalign", "comatch"])
def test_garbage_in_unfilled_bank_rows_changes_nothing(name):
    results = []
    for garbage in (False, True):
        torch.manual_seed(0)
        method = make_method(5, name=name, bank_size=64, threshold=0.5)
        for column_name, column in method.bank.named_buffers():
            if garbage and column_name != "filled":
                column.fill_(torch.nan if column.is_floating_point() else 99)
        results.append([take_step(method, step, *random_outputs(5))[1] for step in range(3)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("name", SEMI_SUPERVISED)
def test_only_an_accepted_commit_changes_state(name):
    torch.manual_seed(0)
    method = make_method(5, name=name, cluster_slices=2)
    take_step(method, 0, *random_outputs(5))
    before = {key: value.clone() for key, value in method.state_dict().items()}
    take_step(method, 1, *random_outputs(5, sharpness=torch.nan), accepted=~YES)
    torch.testing.assert_close(dict(method.state_dict()), before, atol=0, rtol=0)
    take_step(method, 1, *random_outputs(5))
    assert not torch.equal(method.alignment.history, before["alignment.history"])


@pytest.mark.parametrize("classes", [10, 100, 1000])
def test_samples_become_confident_from_random_pivots(classes):
    """A linear network on well-separated classes, with the default threshold and temperature."""
    torch.manual_seed(0)
    method = make_method(classes, batch=64, ratio=1, embedding=32, bank_size=256)
    centres = 8 * unit(classes, 32, dtype=torch.float32)
    classifier, projector = torch.nn.Linear(32, classes), torch.nn.Linear(32, 32)
    pivots = unit(classes, 3, 32, dtype=torch.float32).requires_grad_()
    optimizer = torch.optim.Adam([*classifier.parameters(), *projector.parameters(), pivots], lr=0.03)

    def network(labels):
        inputs = centres[labels] + 0.3 * torch.randn(len(labels), 32)
        return Outputs(classifier(inputs), normalize(projector(inputs)), normalize(pivots, dim=-1))

    rates = []
    for step in range(150):
        labels, hidden = torch.randint(classes, (2, 64))
        outputs = {"labelled": network(labels), "strong": network(hidden)}
        targets, losses = take_step(method, step, outputs, network(hidden).detach(), labels)
        optimizer.zero_grad()
        total_loss(method, losses).backward()
        optimizer.step()
        rates.append((targets.mask & (targets.labels == hidden)).float().mean())
    assert rates[0] == 0
    assert np.mean(rates[-10:]) > 0.8


def test_alignment_pulls_biased_predictions_to_the_prior():
    torch.manual_seed(0)
    alignment = make_method(2, class_prior=[3, 1]).alignment
    aligned = alignment(torch.tensor([[0.0, 2.0]]).expand(64, 2))
    torch.testing.assert_close(aligned.probabilities[0], torch.tensor([0.75, 0.25]))
    with pytest.raises(UserError, match="lists 3 shares, but the data has 2"):
        make_method(2, class_prior=[1, 1, 1])


def estimated_prior(frequencies, freeze=True):
    logits = torch.tensor(frequencies).log().expand(64, -1)
    return make_method(len(frequencies), freeze=freeze, class_prior="auto").alignment(logits).prior


def test_the_auto_prior_is_uniform_on_a_pool_that_looks_nearly_balanced():
    torch.testing.assert_close(estimated_prior([0.28, 0.26, 0.24, 0.22]), torch.full((4,), 0.25))


def test_the_auto_prior_follows_a_long_tail_but_lifts_its_end():
    prior = estimated_prior([0.7, 0.2, 0.07, 0.03])
    assert 0.6 < prior[0] < 0.7 and 0.03 < prior[3] < 0.05


def test_a_backbone_that_trains_is_only_half_believed():
    torch.testing.assert_close(estimated_prior([0.9, 0.1], freeze=False), torch.tensor([0.75, 0.25]))


def test_a_prior_of_less_than_full_strength_is_only_approached():
    torch.manual_seed(0)
    kernel, prior = torch.rand(100, 2).double() * torch.tensor([4, 1]), torch.tensor([0.5, 0.5]).double()
    shares = [
        cluster_labels(kernel, scale_columns(kernel, torch.ones(100), prior, prior, 50, Ranks(), strength)).mean(0)[0]
        for strength in (0.0, 0.5, 1.0)
    ]
    assert shares[0] == pytest.approx((kernel[:, 0] / kernel.sum(1)).mean()) and shares[2] == pytest.approx(0.5)
    assert shares[0] - 0.05 > shares[1] > shares[2] + 0.05


@pytest.mark.parametrize("name", [name for name in SEMI_SUPERVISED if name != "anchored"])
def test_a_known_label_takes_the_place_of_its_pseudo_label_and_of_no_other(name):
    torch.manual_seed(0)
    settings = {"name": name, "threshold": 0.9, "confidence_ema": 0}
    weak = random_outputs(5, sharpness=2.0)[1]
    guessed = targets_of(make_method(5, **settings), weak)
    known = (guessed.labels[:6] + 1) % 5
    targets = targets_of(make_method(5, known=known, use_known_labels=True, **settings), weak)
    assert targets.labels[:6].equal(known) and (targets.mask[:6] == 1).all() and not (guessed.mask[:6] == 1).all()
    assert targets.labels[6:].equal(guessed.labels[6:]) and targets.mask[6:].equal(guessed.mask[6:])


def test_the_ramp_raises_only_the_pseudo_label_and_contrastive_weights():
    method = make_method(5, ramp=0.4, lambda_u=100, lambda_p=10, lambda_c=1000)
    losses = dict.fromkeys(["loss_x", "loss_u", "loss_p", "loss_c"], torch.tensor(1.0))
    for progress, total in [(0.0, 11), (0.1, 11 + 275), (0.4, 1111), (0.9, 1111)]:
        method.progress.fill_(progress)
        assert total_loss(method, losses).item() == pytest.approx(total)


def test_the_cluster_labels_come_in_over_the_first_half():
    torch.manual_seed(0)
    method, weak = make_method(5, alpha=1.0, late_alpha=0.0), random_outputs(5)[1]
    for progress, share in [(0.0, 1.0), (0.125, 0.75), (0.5, 0.0), (0.9, 0.0)]:
        method.progress.fill_(progress)
        targets = targets_of(method, weak)
        mixed = torch.lerp(targets.per_image["clusters"], method.alignment(weak.logits).probabilities, share)
        assert method.alpha == share and targets.labels.equal(mixed.argmax(1))


def test_simmatch_merges_the_copies_of_a_labelled_image_and_ignores_those_not_yet_seen():
    torch.manual_seed(0)
    method, (outputs, weak, _) = make_method(5, name="simmatch"), random_outputs(5)
    labels, seen = torch.tensor([3, 0, 3, 1]), outputs["labelled"].embedding.detach()
    targets, losses = take_step(method, 0, outputs, weak, labels)
    assert losses["loss_c"] == 0
    torch.testing.assert_close(targets.per_image["probabilities"].sum(1), torch.ones(12))
    torch.testing.assert_close(method.embeddings[[0, 1, 3]], normalize(seen[[1, 3, 0]] + seen[2] * torch.eye(3)[2:].T))
    likeness = targets_of(method, weak).per_image["likeness"]
    assert not likeness[:, [2, 4]].any()
    torch.testing.assert_close(likeness.sum(1), torch.ones(12))


@pytest.mark.parametrize("name", SEMI_SUPERVISED)
def test_one_unlabelled_image_a_step_is_enough(name):
    torch.manual_seed(0)
    method = make_method(5, batch=1, ratio=1, name=name)
    for step in range(2):
        losses = take_step(method, step, *random_outputs(5, batch=1, ratio=1))[1]
        assert all(tensor.isfinite().all() for tensor in [*losses.values(), *method.buffers()])


# One other value for every setting that `losses` or `targets` reads. The training step reads the rest.
OTHER_VALUES = {
    "label_smoothing": 0.1, "threshold": 0.9, "align_window": 2, "class_prior": [1, 2, 3, 4, 5], "lambda_u": 2,
    "ramp": 0.5, "use_known_labels": True, "temperature": 0.5, "bank_size": 16, "alpha": 0.3, "lambda_c": 2,
    "graph_threshold": 0.2, "confidence_ema": 0.9, "lambda_f": 1, "narrowing": 1, "bank_ema": 0.1, "late_alpha": 0.1,
    "beta": 0.1, "epsilon": 0.5, "cluster_power": 1, "assignment": "printed", "sinkhorn_iterations": 1,
    "cluster_slices": 2, "lambda_p": 2, "labelled_rows": False, "own_key": False,
}  # fmt: skip


@pytest.mark.parametrize("name", SEMI_SUPERVISED)
@pytest.mark.parametrize("align", [False, True])
def test_a_setting_changes_the_step_unless_it_is_named_as_unused(name, align):
    usual = {"name": name, "align": align, "threshold": 0.6, "confidence_ema": 0.5, "alpha": 0.7}

    def results(**changed):
        torch.manual_seed(0)
        method = make_method(5, **usual | changed)
        method.progress.fill_(0.25)
        steps = [take_step(method, step, *random_outputs(5, sharpness=3.0)) for step in range(4)]
        return [
            (total_loss(method, losses).item(), [rows.tolist() for rows in targets.per_image.values()])
            for targets, losses in steps
        ]

    own, before = make_method(5, **usual).settings, results()
    keys = dict(own).keys() - {"align", "mixup", "teacher", "weak_gradient"}
    assert {key for key in keys if results(**{key: OTHER_VALUES[key]}) == before} == own.unused().keys()
