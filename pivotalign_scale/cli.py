"""The `pivotalign` command. Each command imports what it needs, so that --help answers at once."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from pivotalign_scale.errors import UserError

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


@app.command()
def prepare(
    source: Annotated[str, typer.Argument(help="Images in any known layout, or a data set's name.")],
    out: Annotated[Path | None, typer.Argument(help="Where the shards go. For a named set: data/NAME.")] = None,
) -> None:
    """Pack images into WebDataset shards."""
    from pivotalign_scale import sources

    sources.prepare(source, out or Path("data") / Path(source).name)


@app.command()
def train(config: Recipe, overrides: Overrides = None) -> None:
    """Train a run, or resume it."""
    from pivotalign_scale.config import load_config

    settings = load_config(config, overrides or [])

    from pivotalign_scale.engine import loop
    from pivotalign_scale.engine.stopping import Stopped

    try:
        loop.train(settings)
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(stop, flush=True)
        raise typer.Exit(stop.exit_code) from None


@app.command()
def check(config: Recipe, overrides: Overrides = None) -> None:
    """Rehearse a training job, and project its hours. Launch it as you would the job."""
    from pivotalign_scale.config import load_config
    from pivotalign_scale.engine.check import check

    check(load_config(config, overrides or []))


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="pivotalign")
    except UserError as error:
        from pivotalign_scale.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        sys.exit(1)
    except SystemExit:
        # Only on an orderly end: after an error the other ranks may never join the teardown.
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_initialized():
            distributed.destroy_process_group()
        raise
