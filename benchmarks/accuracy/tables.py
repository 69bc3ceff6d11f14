"""Results as Markdown: means with their spread, and paired differences with their intervals."""

import itertools
import statistics
from typing import Any

from scipy import stats

from benchmarks.accuracy.runs import ABLATIONS, OTHERS
from benchmarks.accuracy.tasks import TASKS
from benchmarks.timing import table

BySeed = dict[int, float]


def tables(results: list[dict[str, Any]]) -> str:
    columns: dict[str, dict[str, BySeed]] = {}
    for task, measure in itertools.product(TASKS, ("top1", "balanced_top1", "hidden_class")):
        for result in results:
            if result["task"] == task and measure in result and (measure != "balanced_top1" or task == "long_tail"):
                scores = columns.setdefault(task if measure == "top1" else f"{task}, {measure}", {})
                scores.setdefault(result["method"], {})[result["seed"]] = result[measure]
                # An anchored run holds the model that `supervised` would train.
                if measure == "top1" and result["method"] == "default" and result["labels_only_top1"] is not None:
                    scores.setdefault("supervised", {})[result["seed"]] = result["labels_only_top1"]
    found = list(columns.values())
    rows = [[method, *(_mean(scores.get(method)) for scores in found)] for method in [*OTHERS, "default"]]
    rows += [
        [f"default - {method}", *(_paired(scores.get("default"), scores.get(method)) for scores in found)]
        for method in OTHERS
    ]
    rows += [
        [f"{method} - default", *(_paired(scores.get(method), scores.get("default")) for scores in found)]
        for method in ABLATIONS
    ]
    rows.append(["Worst seed, default - supervised", *map(_worst, found)])
    return table(["", *columns], [row for row in rows if any(row[1:])])


def _worst(scores: dict[str, BySeed]) -> str:
    ours, alone = scores.get("default", {}), scores.get("supervised", {})
    gaps = [ours[seed] - alone[seed] for seed in ours.keys() & alone.keys()]
    return f"{min(gaps):+.1f}" if gaps else ""


def _mean(scores: BySeed | None) -> str:
    if not scores:
        return ""
    deviation = f" ± {statistics.stdev(scores.values()):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores.values()):.1f}{deviation}"


def _paired(scores: BySeed | None, against: BySeed | None) -> str:
    """The mean difference over the seeds that both have, with Student's 95% interval."""
    differences = [score - against[seed] for seed, score in (scores or {}).items() if against and seed in against]
    if not differences:
        return ""
    mean = statistics.mean(differences)
    if len(differences) == 1:
        return f"{mean:+.1f}"
    radius = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{mean:+.1f} ({mean - radius:+.1f} to {mean + radius:+.1f})"
