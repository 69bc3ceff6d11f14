"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from pivotalign_scale.config import Config
from pivotalign_scale.data.shards.snapshot import snapshot_files
from pivotalign_scale.devices import peak_memory_gb, tune_allocator, tuned_for
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.errors import UserError, out_of_memory
from pivotalign_scale.io.labels import listing
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.runs.checkpoints import Checkpoint, Checkpoints
from pivotalign_scale.runs.ownership import check_run_dir, make_way
from pivotalign_scale.runs.resuming import check_continues, check_same_run
from pivotalign_scale.runs.weights import keep_final_weights, keep_fixed_weights
from pivotalign_scale.terminal import progress
from pivotalign_scale.training.footprint import TOO_LARGE
from pivotalign_scale.training.logs import Logger, RunningMetrics
from pivotalign_scale.training.optimizer import learning_rate
from pivotalign_scale.training.profiling import peak_flops, profiling
from pivotalign_scale.training.setup import Setup, Trainer
from pivotalign_scale.training.stopping import Stopped, StopRequests, next_on_all_ranks

# fp16 skips a dozen steps in a row at most, while its loss scale settles.
MOST_SKIPPED_IN_A_ROW = 50


@out_of_memory(TOO_LARGE)
def train(
    config: Config,
    *,
    stop_after: int | None = None,
    ranks: Ranks | None = None,
    force: bool = False,
    started: float | None = None,
) -> dict[str, Any]:
    """Train, resume or just report the run in `config.run_dir`, and return its summary.

    Raises `Stopped` after saving, on a signal or at step `stop_after`. `started` is the job's start, by
    `time.perf_counter`, if that was before this call.
    """
    started = started or time.perf_counter()
    ranks = ranks or Ranks.join(config.train.timeout_s)
    with ranks.together():
        if ranks.is_main:
            check_run_dir(config.run_dir, force=force)
    setup, folder = Setup(config, ranks), RunFolder(config.run_dir)
    tune_allocator(keep_freed_memory=setup.config.train.backend == "ddp")
    with ExitStack() as stack:
        stack.enter_context(tuned_for(ranks.device, setup.config.train.precision))
        with ranks.together():
            if ranks.is_main:
                stack.enter_context(folder.locked())
                if force:
                    make_way(folder.path)
                check_same_run(folder, setup.description)
                if (earlier := config.train.continue_from) and not folder.has_progress():
                    for change in check_continues(RunFolder(earlier), setup.description):
                        ranks.say(f"Unlike in {earlier}: {change}.")
        summary = ranks.collect(folder.summary() if ranks.is_main else None)[0]
        if summary:
            ranks.say(f"{folder.path} has already finished. Set a new run_dir to train again.")
        else:
            summary = _train(setup, folder, stop_after, started)
    ranks.say(_describe_result(summary, folder))
    return summary


def _train(setup: Setup, folder: RunFolder, stop_after: int | None, started: float) -> dict[str, Any]:
    ranks, logger = setup.ranks, None
    checkpoint, source = _resume_point(setup, folder)
    ranks.say("\n".join([*_introduction(setup, first := checkpoint.step if checkpoint else 0), *setup.notes]))
    trainer = Trainer(setup, source)
    if checkpoint:
        trainer.step.load(checkpoint)
    with ExitStack() as stack:
        stack.callback(trainer.workers.close)  # A traceback can keep the trainer, and with it the workers, alive.
        with ranks.together():
            if ranks.is_main:
                behind = [row for row in source.metrics() if row["step"] <= first] if source else []
                _, _, record, labels = setup.description
                folder.begin(setup.config, record, labels, snapshot_files(setup.dataset), behind)
                keep_fixed_weights(folder, trainer.fixed, trainer.fitted)
                logger = stack.enter_context(closing(Logger(setup.config, folder, first)))
        with ranks.together():
            folder.check_visible(ranks.rank)
        _take_steps(trainer, folder, logger, first, stop_after)
        summary, weights = _summary(trainer, folder, started), trainer.final_weights()
        with ranks.together():
            if logger:
                keep_final_weights(folder, weights)
                folder.finish(summary)
                logger.finish(summary["top1"])
    return summary


def _resume_point(setup: Setup, folder: RunFolder) -> tuple[Checkpoint | None, RunFolder | None]:
    """The state to go on from, if there is one, and its run."""
    config, checkpoint = setup.config, Checkpoints(folder.checkpoints, setup.ranks).resume_point()
    if checkpoint is None and config.train.continue_from:
        folder = RunFolder(config.train.continue_from)
        checkpoint = Checkpoints(folder.checkpoints, setup.ranks).newest()
        if checkpoint is None or checkpoint.step != config.optimizer.restart_step:
            raise UserError(
                f"train.continue_from needs the checkpoint of step {config.optimizer.restart_step:,} in "
                f"{folder.checkpoints}. Restore it, or start from the weights alone with model.init_from."
            )
    return checkpoint, folder if checkpoint else None


def _take_steps(trainer: Trainer, folder: RunFolder, logger: Logger | None, first: int, stop_after: int | None) -> None:
    ranks, settings, steps = trainer.ranks, trainer.config.train, trainer.config.train.steps
    checkpoints, saved = Checkpoints(folder.checkpoints, ranks), first

    def save(step: int) -> None:
        nonlocal saved
        if step > saved:
            checkpoints.save(step, trainer.step.state(), settings.keep_checkpoints)
            saved = step

    @contextmanager
    def reading_data(steps_done: int) -> Iterator[None]:
        """An error in here must reach all ranks. The state is sound, so none of the work need be lost."""
        try:
            yield
        except UserError as error:
            if not steps_done:
                raise
            try:
                save(steps_done)
            except UserError as unsaved:
                raise UserError(f"{error}\n{unsaved}") from error
            raise UserError(f"{error}\nThe run is saved up to step {saved:,}. The same command resumes it.") from error

    with ExitStack() as stack:
        stops = stack.enter_context(StopRequests(ranks))
        ranks.say(
            f"{ranks.size} x {ranks.device.type}, {settings.backend}, {settings.precision}; "
            f"{trainer.views_per_step:,} views a step, in {trainer.step.micro_batches} micro-batch(es) a rank."
        )
        advance = stack.enter_context(progress("Training", steps, done=first, show=ranks.is_main))
        batches = stack.enter_context(closing(trainer.loader.batches(range(first, steps))))
        profiled = None
        if settings.profile and ranks.is_main and first < steps:
            profiled = stack.enter_context(profiling(folder.profile, range(first, steps), ranks.device))
        metrics, skipped_in_a_row = RunningMetrics(trainer.method, trainer.views_per_step), 0

        for done in range(first + 1, steps + 1):
            with reading_data(done - 1):
                batch = next_on_all_ranks(batches, ranks)
            metrics.add(trainer.step(done - 1, batch))
            advance(1)
            if profiled:
                profiled()

            evaluate = _due(done, settings.eval_every) and done < steps
            if _due(done, settings.log_every) or evaluate or done == steps:
                row = _row(trainer, metrics, done)
                with reading_data(done):
                    if evaluate and (score := trainer.evaluate()):
                        row["top1"] = score.top1
                        metrics.restart_clock()
                if logger:
                    logger.write(row)
                skipped_in_a_row = skipped_in_a_row + row["steps"] if row["loss"] is None else 0
                if skipped_in_a_row >= min(MOST_SKIPPED_IN_A_ROW, steps):
                    raise UserError(
                        f"The loss has not been finite for {skipped_in_a_row} steps, up to step {done:,}. None of them "
                        "reached the weights. Start a new run with a lower optimizer.lr, or with optimizer.clip_norm."
                    )

            exit_code = 0 if done == stop_after else stops.exit_code()
            if _due(done, settings.checkpoint_every) or exit_code is not None or done == steps:
                save(done)
            if exit_code is not None and done < steps:
                raise Stopped(done, exit_code)


def _row(trainer: Trainer, metrics: RunningMetrics, done: int) -> dict[str, Any]:
    config, ranks = trainer.config, trainer.ranks
    row = {"step": done, **metrics.report(trainer.loader.waited_s)}
    row["lr"] = learning_rate(config.optimizer, done - 1, config.train.steps)
    flops_a_rank = trainer.flops_per_step * row["steps"] / row["seconds"] / ranks.size
    row["tflops"] = flops_a_rank / 1e12
    if peak := peak_flops(ranks.device, config.train.precision):
        row["mfu"] = flops_a_rank / peak
    return row


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _introduction(setup: Setup, first_step: int) -> list[str]:
    config, choice, size, largest = setup.config, setup.choice, setup.config.views.size, setup.dataset.max_side
    added = listing(map(repr, choice.classes[len(setup.dataset.classes) :]))
    lines = [
        f"{config.method.name} with {config.model.backbone} at {size} px: {len(choice.ids):,} labelled of "
        f"{setup.data.images:,} images, {setup.data.classes:,} classes."
        + (f" data.labels adds {added}." if added else ""),
        *choice.notes,
    ]
    # Pretrained weights have a reason to want their own size.
    if size > 2 * largest and not (config.model.pretrained or config.model.init_from):
        lines.append(f"The images have {largest} px at most, and are enlarged. views.size={largest} would be faster.")
    if first_step > config.optimizer.restart_step:
        lines.append(f"Resuming after step {first_step:,}.")
    elif first_step:
        lines.append(f"Continuing {config.train.continue_from} after step {first_step:,}, with a new warm-up.")
    return lines


def _summary(trainer: Trainer, folder: RunFolder, started: float) -> dict[str, Any]:
    """Scores the final model. All ranks must call it, and all get the same answer."""
    setup, ranks, train, check = trainer.setup, trainer.ranks, trainer.config.train, trainer.fall_back_if_need_be()
    score, alone = trainer.evaluate(), check and trainer.evaluate(labels_only=True)
    scored = score.eval_images if score else 0
    rows = ranks.collect(folder.metrics() if ranks.is_main else [])[0]
    seconds = sum(row["seconds"] for row in rows)
    return {
        **{key: getattr(score, key, None) for key in ("top1", "top1_interval", "balanced_top1")},
        "labels_only_top1": alone.top1 if alone else None,
        "label_check": check and check._asdict() | {"trust": check.trust},
        "eval_images": scored,
        "steps": train.steps,
        "world_size": ranks.size,
        "backend": train.backend,
        "precision": train.precision,
        "images_per_s": sum(row["steps"] for row in rows) * trainer.views_per_step / seconds,
        "train_seconds": seconds,
        "job_seconds": ranks.collect(time.perf_counter() - started)[0],
        "peak_memory_gb": max(ranks.collect(peak_memory_gb(ranks.device))),
        "skipped_steps": sum(row["skipped_steps"] for row in rows),
        "corrupt_images": len(set().union(*ranks.collect(trainer.loader.corrupt))),
        "corrupt_eval_images": len(setup.evaluation.ids) - scored if setup.evaluation else 0,
        "labelled_images": len(setup.choice.ids),
        "labels_hash": setup.choice.digest,
    }


def _describe_result(summary: dict[str, Any], folder: RunFolder) -> str:
    if summary["top1"] is None and summary["corrupt_eval_images"]:
        lines = ["There is no score."]
    elif summary["top1"] is None:
        lines = ["There is no score: the data has no evaluation set. Set data.holdout=0.2 to get one."]
    else:
        low, high = summary["top1_interval"]
        lines = [
            f"Top-1 {summary['top1']:.2f}% (95% interval {low:.1f} to {high:.1f}) on {summary['eval_images']:,} images."
        ]
    if (alone := summary.get("labels_only_top1")) is not None:
        lines.append(f"The labels alone give {alone:.2f}%.")
    # Only bad news, as the check leans towards the pivots.
    if (check := summary.get("label_check")) and check["trust"] < 1:
        are_harmful = check["spoilt"] > check["mended"]
        reason = "the labelled images contradict them" if are_harmful else "the labels barely tell the classes apart"
        lines.append(f"The pivots keep only {check['trust']:.0%} of their vote, as {reason}. More labels would help.")
    for key, what in [
        ("skipped_steps", "steps were skipped as not finite"),
        ("corrupt_images", "pool images did not decode and were replaced"),
        ("corrupt_eval_images", "evaluation images did not decode and are not in the score"),
    ]:
        if summary[key]:
            lines.append(f"{summary[key]:,} {what}.")
    took = f"Trained for {summary['train_seconds']:,.0f} s"
    if whole := summary.get("job_seconds"):
        took += f"; the whole job took {whole:,.0f} s"
    return "\n".join([*lines, f"{took}. The model is in {folder.path}."])
