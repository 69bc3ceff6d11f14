"""Gather what a report can know. Whatever is missing leaves a note that says why."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pivotalign_scale.commands.run import Run
from pivotalign_scale.data.shards import Dataset
from pivotalign_scale.data.shards.identity import distinct_keys
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.evaluation import Predictions
from pivotalign_scale.evaluation.scores import Evaluation, EvaluationSet, evaluation_set, score, unseen, weakest_first
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.runs.provenance import own_data, seen_keys

LEAST_POOL_SAMPLE, POOL_SAMPLE_A_CLASS = 10_000, 30


class Subject:
    """One run. Its classes are numbered as in the report's first run."""

    def __init__(self, path: Path, classes: list[str] | None = None) -> None:
        self.folder = RunFolder(path)
        own = self.folder.record().network["classes"]
        self.classes: list[str] = classes or own
        if sorted(own) != sorted(self.classes):
            odd = ", ".join(sorted(set(own) ^ set(self.classes))[:5])
            raise UserError(f"The runs cannot be compared, as only one of them has the classes {odd}.")
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._numbers = np.array([numbers[name] for name in own])
        self.name = self.folder.path.resolve().name
        self.config, self.summary, self.metrics = self.folder.config(), self.folder.summary(), self.folder.metrics()
        self.labelled = len(self.folder.labels()["ids"])
        self.run: Run | None = None
        self.pivots = np.zeros((len(own), 0, 0))
        self.pool: Predictions | None = None
        self.scored: Predictions | None = None
        self.evaluation: Evaluation | None = None

    def load(self, ranks: Ranks) -> None:
        self.run = Run(self.folder.path, ranks)
        if (heads := self.run.network.heads).pivots is not None:
            self.pivots = heads.unit_pivots().detach().cpu().numpy()[self._numbers.argsort()]

    def look_at(self, dataset: Dataset, pool_ids: np.ndarray, scored: EvaluationSet | None) -> None:
        if self.run is None:
            return
        if self.pivots.size or scored is None:
            self.pool = self._renumbered(self.run.over_split(dataset, dataset.pool, pool_ids, "embedding"))
        if scored:
            self.scored = self._renumbered(self.run.over_split(dataset, scored.split, scored.ids, "embedding"))
        if scored and self.scored:
            self.evaluation = score(self.scored, scored, self.classes)

    def _renumbered(self, results: Predictions) -> Predictions | None:
        return results._replace(ranking=self._numbers[results.ranking]) if results.keys else None


@dataclass
class Study:
    subjects: list[Subject]
    dataset: Dataset | None = None
    scored: EvaluationSet | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        return self.subjects[0].classes


def gather(run: Path, against: Path | None, data: str | None, ranks: Ranks) -> Study:
    """Both runs are shown the first one's images."""
    first = Subject(run)
    study = Study([first, Subject(against, first.classes)] if against else [first])
    if against and first.name == study.subjects[1].name:
        first.name, study.subjects[1].name = str(run), str(against)
    for subject in study.subjects:
        try:
            subject.load(ranks)
        except UserError as error:
            study.notes.append(f"Only the curves of {subject.name} are shown. {error}")
        else:
            if subject.summary is None:
                study.notes.append(f"{subject.name} has not finished. Its model here is the newest checkpoint's.")
    if first.run:
        try:
            _look_at_images(study, first.run, data)
        except UserError as error:
            if data:
                raise
            study.notes.append(f"What needs the images is left out. {error}")
    return study


def _look_at_images(study: Study, run: Run, data: str | None) -> None:
    study.dataset = dataset = own_data(run.folder, data)
    seen = distinct_keys(*(seen_keys(subject.folder, dataset) for subject in study.subjects))
    study.scored, left_out = unseen(evaluation_set(dataset, run.folder.labels()), seen)
    whom = "one of the runs" if len(study.subjects) > 1 else "the run"
    if left_out and study.scored:
        study.notes.append(
            f"The scores are on {len(study.scored.ids):,} of the evaluation images. They leave out {left_out:,} that "
            f"{whom} had a label for, or a copy of."
        )
    elif left_out:
        study.notes.append(f"There are no scores or mistakes, as {whom} had a label for every evaluation image.")
    elif study.scored is None:
        study.notes.append(
            "There are no scores or mistakes, as there is no evaluation set. data.holdout=0.2 makes one."
        )
    count = max(LEAST_POOL_SAMPLE, POOL_SAMPLE_A_CLASS * len(study.classes))
    pool_ids = np.sort(np.random.default_rng(0).permutation(len(dataset.pool))[:count])
    for subject in study.subjects:
        subject.look_at(dataset, pool_ids, study.scored)


MOST_CLASSES_SHOWN = 20


class Focus(NamedTuple):
    order: list[int]
    """Every class, those most worth a look first."""
    shown: list[int]
    """The classes in the matrices and maps."""
    reason: str


def class_numbers(names: Sequence[str], classes: list[str]) -> list[int]:
    if unknown := [name for name in names if name not in classes]:
        raise UserError(f"--class: the run has no class {unknown[0]!r}. Its names look like {classes[0]!r}.")
    if len(set(names)) > MOST_CLASSES_SHOWN:
        raise UserError(f"--class: a report can show at most {MOST_CLASSES_SHOWN} classes in detail.")
    return [classes.index(name) for name in dict.fromkeys(names)]


def focus_on(subject: Subject, asked: list[int]) -> Focus:
    numbers = {name: number for number, name in enumerate(subject.classes)}
    first, reason = asked, "the ones asked for" if asked else "the first ones"
    if not asked and len(numbers) > MOST_CLASSES_SHOWN and (evaluation := subject.evaluation):
        # Each weak class comes with the one that it is most often taken for, so that the matrix shows why.
        taken_for = {pair.true: pair.predicted for pair in reversed(evaluation.confusions)}
        weak = [one.name for one in weakest_first(evaluation.classes)]
        first = [numbers[name] for one in weak for name in (one, taken_for.get(one, one))]
        reason = "the weakest, and those that they are taken for"
    order = list(dict.fromkeys([*first, *numbers.values()]))
    return Focus(order, asked or order[:MOST_CLASSES_SHOWN], reason)
