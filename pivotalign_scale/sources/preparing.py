"""`pivotalign prepare`: bring the set in OUT up to date with SOURCE."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from pivotalign_scale.errors import UserError
from pivotalign_scale.shards.files import is_junk
from pivotalign_scale.shards.manifest import MANIFEST, Manifest, SplitManifest, checksum, parse_manifest
from pivotalign_scale.shards.matching import respell, sorted_classes
from pivotalign_scale.shards.remote import is_url
from pivotalign_scale.sources.contents import EVALUATION, POOL, Contents
from pivotalign_scale.sources.foreign import ForeignShards, index_shards
from pivotalign_scale.sources.journal import JOURNAL, Record, load_records
from pivotalign_scale.sources.layouts import Source, find_source, read_source
from pivotalign_scale.sources.options import Options
from pivotalign_scale.sources.packing import Packer
from pivotalign_scale.sources.publishing import evaluation_digests, publish
from pivotalign_scale.sources.summary import Summary, conflict_notes, summarise
from pivotalign_scale.terminal import say


def prepare(
    source: str | Path,
    out: str | Path,
    *,
    size: int = 256,
    shard_images: int = 1280,
    workers: int | None = None,
    max_corrupt: float = 0.01,
    keep_duplicates: bool = False,
    add: bool = False,
    image_field: str | None = None,
    label_field: str | None = None,
    eval_shards: str | None = None,
) -> Summary:
    """Write the images of `source` to `out` as WebDataset shards, or index shards that exist already.

    size: larger images shrink to this short side, with a long side of at most 1.5 times it.
    shard_images: images a shard.
    workers: processes; the default is one a core.
    max_corrupt: share of the images that may be unusable.
    keep_duplicates: keep training images that equal an evaluation image.
    add: add `source` to a set that was made from another one.
    image_field, label_field: the fields of existing shards, or the columns of Parquet files.
    eval_shards: existing shards to evaluate on, when `source` names existing shards to train on.
    """
    options = Options(size, shard_images, workers, max_corrupt, keep_duplicates, image_field, label_field, eval_shards)
    if is_url(str(out)):
        raise UserError(f"OUT must be a local folder. Prepare there, then upload it to {out}.")
    out = Path(out).expanduser()
    found = find_source(str(source), out, options)
    try:
        with _sole_writer(out):
            summary = _update(found, out, options, add)
    except OSError as error:
        raise UserError(f"Cannot prepare {out}: {error}. Put that right and run this again to continue.") from error
    say(str(summary))
    return summary


@contextmanager
def _sole_writer(out: Path) -> Iterator[None]:
    journal = out / JOURNAL
    is_ours = journal.is_dir() or (out / MANIFEST).exists()
    if out.exists() and not is_ours and not all(is_junk(path.name) for path in out.iterdir()):
        raise UserError(f"{out} holds other files. Give a new or empty folder as OUT.")
    is_new = not out.exists()
    journal.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(journal / "lock", timeout=0):
            yield
    except Timeout as error:
        raise UserError(f"Another `pivotalign prepare` is writing {out}. Wait for it to finish.") from error
    except UserError:
        if is_new and not any(path.is_file() and path.name != "lock" for path in journal.rglob("*")):
            shutil.rmtree(out)  # made just now, and it holds no work to continue from
        raise


def _update(source: Source, out: Path, options: Options, add: bool) -> Summary:
    previous = parse_manifest((out / MANIFEST).read_bytes(), str(out)) if (out / MANIFEST).exists() else None
    sources = dict(previous.sources) if previous else {}
    if sources and source.name not in sources and not add:
        raise UserError(
            f"{out} was prepared from {', '.join(sources)}. "
            f"Pass --add to add {source.name} to it, or choose another OUT."
        )
    listed = {shard.path for split in _splits(previous) for shard in split.shards}
    journal = load_records(out)
    intact = [record for record in journal if record.is_intact(out)]
    sound = listed & {record.shard for record in intact}
    state = checksum(f"{source.state()} {replace(options, workers=None)}".encode())
    if previous and sources.get(source.name) == state and sound == listed:
        with suppress(UserError):  # a damaged index is written again below
            return summarise(out, previous, options.keep_duplicates, ["Nothing has changed since the last run."])

    sources[source.name] = state
    own = [record for record in intact if record.source == source.name]
    others = [record for record in intact if record.source != source.name and record.shard in listed]
    lost = sorted(listed - sound - {record.shard for record in journal if record.source == source.name})
    if lost and len(sources) > 1:
        raise UserError(f"{out / lost[0]} is missing or changed. Mend the set first, by preparing its source again.")
    earlier_classes = previous.classes if previous else []
    scratch = out / JOURNAL / "scratch"
    contents = read_source(source, scratch, options)
    say(f"Reading {source.name} as {contents.layout}.")

    if isinstance(contents, ForeignShards):
        records = index_shards(contents, source.name, own, out, options)
        labels = {label for record in records for label in record.labels if label is not None}
        classes, folds = _merge_classes(sorted_classes(labels), earlier_classes, bool(others)), []
    else:
        if (position := list(sources).index(source.name)) > 0:
            _prefix_names(contents, f"{Path(source.name).name}-{position + 1}/")
        _note_removals(contents, [record for record in own if record.shard in listed], source, out)
        classes = _settle_classes(contents, earlier_classes, bool(others))
        packer = Packer(out, source.name, classes, options, own, reserved=sound)
        evaluation = packer.pack(EVALUATION, contents.evaluation, set())
        unwanted = set() if options.keep_duplicates else set(evaluation_digests(others + evaluation))
        records, folds = packer.pack(POOL, contents.pool, unwanted) + evaluation, contents.folds

    if previous and others:
        folds = folds or previous.folds
    records = sorted(others + records, key=lambda record: list(sources).index(record.source))
    manifest = publish(out, records, classes, folds, sources, options)
    shutil.rmtree(scratch, ignore_errors=True)
    return summarise(out, manifest, options.keep_duplicates, contents.notes + conflict_notes(records))


def _splits(manifest: Manifest | None) -> list[SplitManifest]:
    return [split for split in (manifest.pool, manifest.evaluation) if split] if manifest else []


def _note_removals(contents: Contents, published: list[Record], source: Source, out: Path) -> None:
    """The set follows its source, but may be the only copy left of a source that was emptied."""
    before = {name for record in published for name in record.names}
    gone = before.difference(item.name for item in contents.pool + contents.evaluation) if before else before
    if len(gone) > len(before) / 2:
        raise UserError(
            f"{len(gone):,} of the {len(before):,} images in {out}, such as {min(gone)}, "
            f"are no longer in {source.name}. "
            "Choose another OUT, or put the new images in a folder of their own and pass --add."
        )
    if gone:
        contents.notes.append(f"Removed images that are no longer in the source: {len(gone):,}")


def _prefix_names(contents: Contents, prefix: str) -> None:
    """Two sources may both have a `train/cat/1.jpg`."""
    for items in contents.pool, contents.evaluation:
        items[:] = [item._replace(name=prefix + item.name) for item in items]
    contents.folds = [[prefix + name for name in fold] for fold in contents.folds]


def _merge_classes(found: list[str], earlier: list[str], earlier_in_use: bool) -> list[str]:
    """Classes keep their numbers when new ones join them."""
    if earlier_in_use or set(earlier) <= set(found):
        return list(dict.fromkeys(earlier + found))
    return found


def _settle_classes(contents: Contents, earlier: list[str], earlier_in_use: bool) -> list[str]:
    """Decide the class order, and respell the labels in `contents` to match."""
    found = contents.classes or sorted_classes(item.label for item in contents.pool if item.label is not None)
    if earlier_in_use:
        found = list(respell(found, earlier).values())
    classes = _merge_classes(found, earlier, earlier_in_use)
    for items in contents.pool, contents.evaluation:
        spelling = respell((item.label for item in items if item.label is not None), classes)
        classes = classes or sorted_classes(spelling.values())  # with an unlabelled pool, evaluation names them
        known = set(classes)
        for i, item in enumerate(items):
            if item.label is None or item.label in known:
                continue
            if spelling[item.label] not in known:
                raise UserError(
                    f"{item.name} is of class {item.label!r}, which has no training image. "
                    "Correct the class name, add training images, or remove the class from the evaluation set."
                )
            items[i] = item._replace(label=spelling[item.label])
    return classes
