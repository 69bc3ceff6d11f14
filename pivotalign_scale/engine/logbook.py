"""Where a log line goes: metrics.jsonl, the trackers and the terminal. Only the main rank writes."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import filter_trackers

from pivotalign_scale.config import Config
from pivotalign_scale.config.recipes import flatten
from pivotalign_scale.errors import UserError
from pivotalign_scale.run_folder import RunFolder
from pivotalign_scale.run_folder.files import writing
from pivotalign_scale.terminal import say

SHOWN = {
    "loss": "loss {:.3f}",
    "mask_rate": "confident {:.0%}",
    "pseudo_label_accuracy": "of which right {:.1%}",
    "top1": "top-1 {:.2f}%",
    "images_per_s": "{:,.0f} views/s",
    "data_wait": "data wait {:.0%}",
}


class Logbook:
    def __init__(self, config: Config, folder: RunFolder, accelerator: Accelerator, first_step: int) -> None:
        self.folder, self.accelerator, self.steps = folder, accelerator, int(config.train.steps)
        self._warned: set[str] = set()
        wanted: list[Any] = list(config.train.trackers)
        accelerator.project_configuration.set_directories(str(folder.path))
        accelerator.log_with = filter_trackers(wanted, str(folder.path))
        if missing := set(wanted) - set(map(str, accelerator.log_with)):
            raise UserError(f"train.trackers needs a package that is not installed: pip install {' '.join(missing)}")
        # TensorBoard hides the steps after `purge_step` that an interrupted attempt logged.
        with writing(folder.path):
            accelerator.init_trackers("pivotalign", init_kwargs={"tensorboard": {"purge_step": first_step + 1}})
        for tracker in accelerator.trackers:
            if tracker.name != "tensorboard":  # There it would show as a second, empty run.
                tracker.store_init_configuration(flatten(config.model_dump()))

    def write(self, row: dict[str, Any]) -> None:
        step = row["step"]
        self.folder.add_metrics(row)
        known = {name: value for name, value in row.items() if value is not None and name != "step"}
        with writing(self.folder.path):
            self.accelerator.log(known, step=step)
        left = timedelta(seconds=round((self.steps - step) * row["seconds"] / row["steps"]))
        shown = [text.format(known[name]) for name, text in SHOWN.items() if name in known]
        say("  ".join([f"step {step:,}/{self.steps:,}", *shown, f"{left} left"]))
        if step > self.steps / 4:
            self._warn_of_collapse(known)

    def close(self) -> None:
        for tracker in self.accelerator.trackers:
            with suppress(OSError):  # A full disk has a clearer error on its way.
                tracker.finish()

    def _warn_of_collapse(self, row: dict[str, Any]) -> None:
        symptoms = {
            "No image is confident, so the pool is not being used. Lower method.threshold.": row.get("mask_rate") == 0,
            "The pseudo-labels crowd into few classes. Check method.class_prior.": row.get("class_use", 1) < 0.3,
            "The pivots of each class have merged. Lower method.epsilon.": row.get("pivot_spread", 1) < 0.005,
        }
        for warning, seen in symptoms.items():
            if seen and warning not in self._warned:
                self._warned.add(warning)
                say(f"Warning: {warning}")
