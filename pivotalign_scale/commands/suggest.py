"""`pivotalign suggest`: a table of the pool images to label next, which `data.labels` takes back."""

import heapq
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
from sklearn.preprocessing import normalize

from pivotalign_scale.commands.outputs import Kind, Output, csv_lines, own_rows
from pivotalign_scale.commands.predict import Prediction, predictions
from pivotalign_scale.commands.run import Run
from pivotalign_scale.data.shards import Dataset
from pivotalign_scale.errors import UserError
from pivotalign_scale.evaluation import Predictions
from pivotalign_scale.io.atomic import replacing
from pivotalign_scale.io.images import open_image
from pivotalign_scale.io.labels import setting, weigh_classes
from pivotalign_scale.io.tables import unescape_cell
from pivotalign_scale.runs.provenance import own_data

COLUMNS = ["path", "label", "guess", "confidence", "pivot"]
UNTOUCHED = "an untouched table of this run's suggestions: it may hold labels that you filled in"
# Nothing tells the copies from someone's own images.
COPIES = Kind("a new folder for --images", lambda _: False, is_folder=True)
# A larger pool is sampled, which bounds time and memory.
LEAST_CANDIDATES, CANDIDATES_A_CHOICE = 50_000, 10
# A line break, a byte that is not UTF-8, or a space at either end: a table would give back another name.
UNWRITABLE = re.compile(r"[\r\n\ud800-\udfff]|^\s|\s$")


def suggest(
    run: Run,
    count: int,
    out: Path | None,
    *,
    data: str | Path | None = None,
    images: Path | None = None,
    force: bool = False,
) -> list[Prediction]:
    """Write the suggestions, with an empty label, above every label that the run had. `images` gets copies of them.

    Without `out`, no table is written.
    """
    ranks, dataset = run.ranks, own_data(run.folder, data)
    # The table is for the set as it is now, in which images may have been renamed or removed.
    names = [name or "" for name in dataset.pool.present_names()]
    ids, labels = (part.tolist() for part in run.folder.all_labels())
    by_name = {names[i]: run.classes[label] for i, label in zip(ids, labels, strict=True) if names[i]}
    by_name |= dataset.pool.labels_since(dataset.classes)
    earlier = [list(row) for row in by_name.items()]
    if lost := next((name for name in by_name if UNWRITABLE.search(name)), None):
        raise UserError(f"A table cannot name the labelled image {lost!r}. Rename it, then prepare and train again.")
    free = np.array([i for i, name in enumerate(names) if name and name not in by_name and not UNWRITABLE.search(name)])
    if not len(free):
        raise UserError("The run had a label for every image of the pool that it knew, so there is nothing to suggest.")
    if not 1 <= count <= len(free):
        raise UserError(f"--count must lie between 1 and {len(free):,}, the pool images that have no label.")
    untouched = Kind(UNTOUCHED, lambda path: _is_untouched(path, earlier))
    table = Output(out, untouched, force, inputs=[run.config.data.labels]) if out else None
    copies = Output(images, COPIES, force) if images else None
    for output in filter(None, (table, copies)):
        output.check(ranks)

    chosen = _choose(run, dataset, free, run.folder.labels()["ids"], count, names)
    with ranks.together(), ExitStack() as stack:
        if table and ranks.is_main:
            new = ([path, "", *rest] for path, *rest in map(Prediction.cells, chosen.values()))
            stack.enter_context(table.open()).write(
                csv_lines([COLUMNS, *new, *([*row, "", "", ""] for row in earlier)])
            )
        if copies and ranks.is_main:
            copies.check()
            _copy_images(dataset, list(chosen), copies.path)
    return list(chosen.values())


def next_round(run: Run, table: Path, data: str | None = None) -> str:
    folder = run.folder.path.resolve()
    settings = [f"data.labels={table}", f"run_dir={folder}-next", *([f"data.root={data}"] if data else [])]
    if not run.config.data.holdout:  # Or the next holdout would have to come mostly from the hard, suggested images.
        settings.append(f"model.init_from={folder}")
    marks, doubtful = weigh_classes(run.classes)
    if marks or doubtful:  # The table repeats the run's labels, and these must stay classes.
        settings.append(setting("exact_labels", dict.fromkeys([*run.config.data.exact_labels, *marks, *doubtful])))
    if run.config.train.continue_from:
        settings.append("train.continue_from=null")
    command = shlex.join(["pivotalign", "train", "--config", str(folder / "config.yaml"), *settings])
    return f"Fill in its label column, then start the next round:\n  {command}"


def _choose(
    run: Run, dataset: Dataset, free: np.ndarray, labelled: np.ndarray, count: int, names: list[str]
) -> dict[int, Prediction]:
    rng, most = np.random.default_rng(run.config.seed), max(LEAST_CANDIDATES, CANDIDATES_A_CHOICE * count)
    ids = np.union1d(rng.permutation(free)[:most], rng.permutation(labelled)[:most])
    # A projector's embedding has lost what differs within a class. Pivots that are sums need none.
    results = run.over_split(dataset, dataset.pool, ids, "embedding" if run.network.spec.sums_pivots else "features")
    rows = choose(results, np.isin(results.keys, labelled), count)
    guesses = list(predictions(results, [names[i] for i in results.keys], run.classes))
    return {results.keys[row]: guesses[row] for row in rows}


def _is_untouched(table: Path, earlier: list[list[str]]) -> bool:
    """Whether it is a table of this run's suggestions in which no label has been filled in."""
    rows = own_rows(table, COLUMNS)
    return [[unescape_cell(path), unescape_cell(label)] for path, label, *_ in rows if label] == earlier


def _copy_images(dataset: Dataset, ids: list[int], folder: Path) -> None:
    """Each is named after its line in the table."""
    for line, image in enumerate(ids, 2):
        with replacing(folder / f"{line:05}.png") as file:
            open_image(dataset.pool.read(image, scattered=True), levels=dataset.pool.levels).save(file, "PNG")


MOST_IN_A_CLASS = 2048
# The similarity of two images falls to 1 / e at this share of the mean cosine distance within a class.
REACH = 0.5
ACROSS_PIVOTS = 0.8
# Even a confident image counts this much: with few labels, a network can be sure of a whole wrong cluster.
LEAST_DOUBT = 0.5

Similarity = Callable[[np.ndarray, np.ndarray], np.ndarray]


def choose(results: Predictions, labelled: np.ndarray, count: int) -> list[int]:
    """`count` rows of `results`, best first. Its vectors are features, and `labelled` marks rows not to choose."""
    features, pivots = normalize(results.vectors - results.vectors.mean(0), copy=False), results.pivot
    doubt = LEAST_DOUBT + 1 - (results.probabilities[:, 0] - results.probabilities[:, 1])
    classes = [np.flatnonzero(results.predicted == label) for label in np.unique(results.predicted)]
    # The mean dot product in a set of vectors is the squared length of their mean.
    spread = sum(len(rows) * (1 - np.square(features[rows].mean(0)).sum()) for rows in classes) / len(features)
    width = REACH * max(float(spread), 1e-3)

    def similarity(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        near = np.exp((features[rows] @ features[others].T - 1) / width)
        return np.where(pivots[rows, None] == pivots[others], near, ACROSS_PIVOTS * near)

    queues = []
    for rows in classes:
        free = np.random.default_rng(0).permutation(rows[~labelled[rows]])
        sample, rest = np.split(free, [MOST_IN_A_CLASS])
        if len(sample):
            weights = doubt[sample] * (len(free) / len(sample))
            queues.append(_by_gain(sample, rows[labelled[rows]], weights, similarity))
        # Below every gain: once all the samples are taken, the classes give the rest in proportion.
        queues.append(zip(np.linspace(-1, -2, len(rest)).tolist(), rest.tolist(), strict=True))
    return [row for _, row in islice(heapq.merge(*queues, key=lambda choice: -choice[0]), count)]


def _by_gain(
    rows: np.ndarray, labelled: np.ndarray, weights: np.ndarray, similarity: Similarity
) -> Iterator[tuple[float, int]]:
    """The rows in greedy order, each with the cover that it adds."""
    kernel, cover = similarity(rows, rows), similarity(rows, labelled).max(1, initial=0)
    # A gain only ever shrinks, so just the best of the stale ones needs working out again.
    stale = list(zip((-np.maximum(kernel - cover, 0) @ weights).tolist(), range(len(rows)), strict=True))
    heapq.heapify(stale)
    while stale:
        _, place = heapq.heappop(stale)
        gain = float(np.maximum(kernel[place] - cover, 0) @ weights)
        if stale and gain < -stale[0][0]:
            heapq.heappush(stale, (-gain, place))
        else:
            cover = np.maximum(cover, kernel[place])
            yield gain, int(rows[place])
