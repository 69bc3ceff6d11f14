"""Final accuracy for methods by seeds by tasks. Finished runs are remembered, so the same command resumes.

    python -m benchmarks.accuracy --domains FOLDER --cifar10 FOLDER --tiny FOLDER --fashion FOLDER [--tasks ...]

For a seed, every method gets the same labelled images, batches and steps. `--tune` scores on images held out of the
pool, with seeds from 100: choose settings with it, and never with the test sets. Remove results.jsonl after changing
the code or a recipe.
"""

import argparse
import itertools
import json
from pathlib import Path

from benchmarks.accuracy.runs import BASELINES, METHODS, run
from benchmarks.accuracy.tables import tables
from benchmarks.accuracy.tasks import DOMAINS, TASKS, TaskData


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--domains", type=Path, help=f"a folder of {', '.join(DOMAINS)}, each like --cifar10")
    parser.add_argument("--cifar10", help="a folder of {train,test}/<class>/ images")
    parser.add_argument("--tiny", help="Tiny ImageNet, or some of its classes, in its own layout")
    parser.add_argument("--fashion", default="fashion-mnist", help="a folder of IDX files (default: download)")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*BASELINES, "default"])
    parser.add_argument("--seeds", type=int, help="default: 10, or 3 where a run takes longer")
    parser.add_argument("--times", type=int, default=1, help="the tasks' usual labels")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--out", type=Path, default=Path("results/accuracy"))
    arguments = parser.parse_args()
    sources = {"cifar10": arguments.cifar10, "tiny": arguments.tiny, "fashion": arguments.fashion, "digits": "digits"}
    sources |= {name: arguments.domains and str(arguments.domains / name) for name in DOMAINS}
    if missing := {TASKS[task].source for task in arguments.tasks if not sources[TASKS[task].source]}:
        options = {"domains" if source in DOMAINS else source for source in missing}
        parser.error(f"these tasks need --{' and --'.join(sorted(options))}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    log = arguments.out / "results.jsonl"
    log.touch()
    context = {"split": "tune" if arguments.tune else "test", "times": arguments.times, "overrides": arguments.set}

    def finished() -> list[dict]:
        return [row for row in map(json.loads, log.read_text().splitlines()) if context.items() <= row.items()]

    for task in arguments.tasks:
        data = TaskData(sources, arguments.out).overrides(task, context["split"])
        data.append(f"data.labels={arguments.times * TASKS[task].labels}")
        for number, method in itertools.product(range(arguments.seeds or TASKS[task].seeds), arguments.methods):
            key = {"task": task, "method": method, "seed": number + 100 * arguments.tune}
            if not any(key.items() <= row.items() for row in finished()):
                result = key | context | run(task, data, method, key["seed"], arguments.set)
                with log.open("a") as file:
                    file.write(json.dumps(result) + "\n")
                print(f"{task} {method} seed {key['seed']}: {result['top1']:.2f}", flush=True)
    print(tables(finished()))


if __name__ == "__main__":
    main()
