"""The `pivotalign` command. Each command imports what it needs, so that --help answers at once."""

import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pivotalign_scale.errors import UserError, out_of_memory
from pivotalign_scale.io import silence_decoders
from pivotalign_scale.io.files import user_location, user_path

if TYPE_CHECKING:
    from pivotalign_scale.commands.run import Run

app = typer.Typer(
    help="Train an image classifier from many images and few labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Recipe = Annotated[str, typer.Option("--config", help="A recipe's name, such as digits, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Settings such as train.steps=1000.", metavar="[KEY=VALUE]...")
]
RunPath = Annotated[
    Path, typer.Argument(help="A run's folder. The run may still be in progress.", metavar="RUN", parser=user_path)
]
Images = Annotated[
    list[str], typer.Argument(help="Image files, folders, tar shards or prepared sets.", metavar="IMAGES...")
]
Workers = Annotated[int | None, typer.Option(help="Decoding processes, in place of the run's data.workers.", min=0)]
MOVED_DATA = "The run's prepared set, if it is no longer at data.root."
MovedData = Annotated[str | None, typer.Option("--data", help=MOVED_DATA, metavar="PATH", parser=user_location)]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that this command did not write.")]


@app.command()
def prepare(
    source: Annotated[
        str,
        typer.Argument(
            help="A folder of images, WebDataset shards, Parquet files, a data set's official files, or its name, "
            "such as digits.",
            metavar="SOURCE",
            parser=user_location,
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Argument(help="Where the shards go. The default is data/NAME.", metavar="[OUT]", parser=user_path),
    ] = None,
    size: Annotated[int, typer.Option(help="Larger images shrink to this short side.")] = 256,
    shard_images: Annotated[int, typer.Option(help="Images a shard.")] = 1280,
    workers: Annotated[int | None, typer.Option(help="Processes. The default is one a core.")] = None,
    max_corrupt: Annotated[float, typer.Option(help="Share of the images that may be unusable.")] = 0.01,
    keep_duplicates: Annotated[
        bool, typer.Option("--keep-duplicates", help="Keep training images that equal an evaluation image.")
    ] = False,
    add: Annotated[bool, typer.Option("--add", help="Add SOURCE to a set that was made from another one.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Use an OUT that holds other files, or drop its label options.")
    ] = False,
    image_field: Annotated[str | None, typer.Option(help="The image's field in shards, or column in a table.")] = None,
    label_field: Annotated[str | None, typer.Option(help="The label's field in shards, or column in a table.")] = None,
    eval_shards: Annotated[str | None, typer.Option(help="Shards to evaluate on, when SOURCE is shards.")] = None,
    levels: Annotated[
        str | None,
        typer.Option(
            help="The values of deep images that become black and white, and any between.", metavar="BLACK,WHITE"
        ),
    ] = None,
    table: Annotated[
        list[str] | None,
        typer.Option(help="A table with the labels, or a pattern of them, or none. May be repeated.", metavar="FILE"),
    ] = None,
    label_from_name: Annotated[
        str | None, typer.Option(help=r"Take the label from the file's name, as in '(.+)_\d+'.", metavar="REGEX")
    ] = None,
    class_folders: Annotated[
        bool, typer.Option("--class-folders", help="The top folders are classes, even one called test or train.")
    ] = False,
    exact_labels: Annotated[
        bool, typer.Option("--exact-labels", help="Every label is a class as written, even -1, or A beside a.")
    ] = False,
    no_label: Annotated[
        list[str] | None, typer.Option(help="A label that means that there is none. May be repeated.", metavar="MARK")
    ] = None,
) -> None:
    """Pack images into WebDataset shards.

    Run it again to continue after an interruption, or to follow changes in SOURCE.
    """
    from pivotalign_scale.data.prepare import prepare

    prepare(
        source,
        out or Path("data") / Path(source).name,
        size=size,
        shard_images=shard_images,
        workers=workers,
        max_corrupt=max_corrupt,
        keep_duplicates=keep_duplicates,
        add=add,
        force=force,
        image_field=image_field,
        label_field=label_field,
        eval_shards=eval_shards,
        table=table or (),
        label_from_name=label_from_name,
        class_folders=class_folders,
        exact_labels=exact_labels,
        no_label=no_label or (),
        levels=levels,
    )


@app.command()
def train(
    config: Recipe,
    overrides: Overrides = None,
    force: Annotated[
        bool, typer.Option("--force", help="Train in a folder that is no run, and move aside what is in the way.")
    ] = False,
) -> None:
    """Train a run, or resume it.

    For example: pivotalign train --config frozen data.root=data/mine run_dir=runs/mine

    To train a finished run further, give train.continue_from=RUN, a larger train.steps and a new run_dir.
    """
    started = time.perf_counter()  # Importing takes much of a short job.
    from pivotalign_scale.runs import load_settings

    settings = load_settings(config, overrides or [])

    from pivotalign_scale import training
    from pivotalign_scale.training.stopping import Stopped

    try:
        training.train(settings, force=force, started=started)
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(stop, flush=True)
        raise typer.Exit(stop.exit_code) from None


@app.command()
def check(config: Recipe, overrides: Overrides = None) -> None:
    """Rehearse a training job, and project its hours.

    Launch it as you would the job.
    """
    from pivotalign_scale.commands.check import check
    from pivotalign_scale.runs import load_settings

    check(load_settings(config, overrides or []))


@app.command()
def evaluate(
    run: RunPath,
    data: Annotated[
        str | None,
        typer.Argument(
            help="A prepared set or a folder of labelled images, matched by class name.",
            metavar="[DATA]",
            parser=user_location,
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Also write every figure as JSON.", metavar="FILE.json", parser=user_path)
    ] = None,
    moved_to: MovedData = None,
    include_training: Annotated[
        bool, typer.Option("--include-training", help="A training score: keep the images that the run had labels for.")
    ] = False,
    workers: Workers = None,
    force: Force = False,
) -> None:
    """Score a run, on its own evaluation set or on DATA.

    Prints top-1, top-5, balanced accuracy, calibration error, scores by class and the commonest confusions.
    """
    from pivotalign_scale.commands.evaluate import describe, evaluate
    from pivotalign_scale.commands.outputs import SCORES, Output

    with _opened(run, workers) as opened:
        if out:
            Output(out, SCORES, force).check(opened.ranks)
        result = evaluate(opened, data, moved_to=moved_to, include_training=include_training)
    opened.ranks.say(describe(result))
    if out and opened.ranks.is_main:
        with Output(out, SCORES, force).open() as file:
            file.write(json.dumps(result.model_dump(), indent=2).encode())


@app.command()
def predict(
    run: RunPath,
    images: Images,
    out: Annotated[Path, typer.Option(help="The table to write.", metavar="FILE.csv", parser=user_path)],
    workers: Workers = None,
    force: Force = False,
) -> None:
    """Classify images into a table.

    Its columns are path, label, confidence and pivot. A file that gets no row is named, and the rest go on.
    """
    from pivotalign_scale.commands.inputs import Inputs
    from pivotalign_scale.commands.predict import predict

    with _opened(run, workers) as opened:
        predict(opened, Inputs(images), out, force=force)


@app.command()
def embed(
    run: RunPath,
    images: Images,
    out: Annotated[Path, typer.Option(help="A .npz or .npy file.", metavar="FILE", parser=user_path)],
    features: Annotated[bool, typer.Option("--features", help="The backbone's output, not the embedding.")] = False,
    workers: Workers = None,
    force: Force = False,
) -> None:
    """Write a vector for each image.

    FILE.npz holds the arrays `paths` and `embeddings`. FILE.npy holds the embeddings, with FILE.paths.csv beside it.
    """
    from pivotalign_scale.commands.inputs import Inputs
    from pivotalign_scale.commands.predict import embed

    with _opened(run, workers) as opened:
        embed(opened, Inputs(images), out, features=features, force=force)


@app.command()
def suggest(
    run: RunPath,
    count: Annotated[int, typer.Option(help="How many images to suggest.", metavar="N", min=1)],
    out: Annotated[Path, typer.Option(help="The table to write.", metavar="FILE.csv", parser=user_path)],
    images: Annotated[
        Path | None,
        typer.Option(help="A new folder for copies of the images, named by line.", metavar="FOLDER", parser=user_path),
    ] = None,
    data: MovedData = None,
    force: Force = False,
) -> None:
    """Choose the images to label next.

    Fill in the table's label column, and train with data.labels=FILE.csv. It also holds the labels that the run had.
    """
    from pivotalign_scale.commands.suggest import next_round, suggest

    with _opened(run) as opened:
        chosen = suggest(opened, count, out, data=data, images=images, force=force)
    opened.ranks.say(f"Wrote {len(chosen):,} suggestions to {out}. {next_round(opened, out, data)}")


@app.command()
def export(
    run: RunPath,
    out: Annotated[
        Path, typer.Option(help="FILE.onnx, or a new folder for timm to load.", metavar="PATH", parser=user_path)
    ],
    force: Force = False,
) -> None:
    """Export the model to ONNX or timm.

    The export is run against the original before it is written.
    """
    from pivotalign_scale.commands.export import export
    from pivotalign_scale.terminal import say

    say(f"Wrote {out}. Its logits are within {export(run, out, force=force):.1g} of the run's.")


@app.command()
def report(
    run: RunPath,
    against: Annotated[
        Path | None, typer.Option(help="A run to set beside it.", metavar="OTHER_RUN", parser=user_path)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The default is RUN/report.html.", metavar="FILE.html", parser=user_path)
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="A class to show in detail. Repeat it for more.", metavar="NAME")
    ] = None,
    data: MovedData = None,
    force: Force = False,
) -> None:
    """Write one HTML page about a run.

    It shows the sub-classes, a map of the embeddings, confusions, confident mistakes and the training curves.
    """
    from pivotalign_scale.commands.report import write_report
    from pivotalign_scale.devices import tune_allocator, tuned_for
    from pivotalign_scale.distributed import Ranks

    ranks = Ranks.join(cpu_will_do=True)
    tune_allocator()
    with tuned_for(ranks.device, "fp32"):
        write_report(run, ranks, against=against, out=out, data=data, classes=classes or [], force=force)


@app.command()
def compare(
    runs: Annotated[
        list[Path], typer.Argument(help="Run folders, or folders of them.", metavar="RUN...", parser=user_path)
    ],
) -> None:
    """Set runs side by side in one table.

    Runs that differ only in their seed share a row, with the mean and the spread of their scores.
    """
    from pivotalign_scale.commands.compare import compare
    from pivotalign_scale.terminal import say

    say(compare(runs))


@app.command(hidden=True)
def array_task(
    index: Annotated[int, typer.Argument(help="The task's number.")],
    config: Annotated[str, typer.Argument(help="Its recipe.")],
    overrides: Overrides = None,
) -> None:
    """For launch/train.sbatch: the overrides that give one task of an array its own seed and folder, one a line.

    An array that continues an earlier one takes each seed's own run from it.
    """
    from pivotalign_scale.runs import load_settings

    settings = load_settings(config, overrides or [])
    print(f"seed={(seed := settings.seed + index)}")
    for key, folder in {"run_dir": settings.run_dir, "train.continue_from": settings.train.continue_from}.items():
        if folder:
            print(f"{key}={Path(folder) / f'seed-{seed}'}")


@contextmanager
def _opened(run: Path, workers: int | None = None) -> Iterator[Run]:
    """A command has its process to itself, so it may tune it."""
    from pivotalign_scale.commands.run import Run
    from pivotalign_scale.devices import tune_allocator, tuned_for
    from pivotalign_scale.distributed import Ranks

    opened = Run(run, Ranks.join(cpu_will_do=True), workers)
    tune_allocator()
    with tuned_for(opened.ranks.device, "fp32"):
        yield opened


def _first_on_node_to_say(message: str) -> bool:
    """Ranks that fail alike need print only once. torchrun gives each attempt a folder on every node."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name == "error.json":
        try:
            (error_file.parent.parent / f"said-{zlib.crc32(message.encode())}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


@contextmanager
def _files_named() -> Iterator[None]:
    """What the system says about a named file is the user's to mend, wherever it comes up."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Put that right and run this again.") from error


def main(arguments: list[str] | None = None) -> None:
    silence_decoders()
    try:
        with _files_named(), out_of_memory("Use fewer --workers, or a machine with more memory."):
            app(arguments, prog_name="pivotalign")
    except UserError as error:
        from pivotalign_scale.terminal import printable

        message = f"Error: {printable(str(error))}"
        if _first_on_node_to_say(message):
            print(message, file=sys.stderr, flush=True)
        sys.exit(1)
    except SystemExit as end:
        # Only on an orderly end: after an error the other ranks may never join the teardown.
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_initialized():
            distributed.destroy_process_group()
            if "RANK" in os.environ and isinstance(end.code, int):
                _end_rank(end.code)
        raise


def _end_rank(code: int) -> None:
    """Skip Python's shutdown, as every file is closed by now.

    FSDP2 keeps gloo's threads alive, and one that frees a tensor during the shutdown aborts the finished job.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
