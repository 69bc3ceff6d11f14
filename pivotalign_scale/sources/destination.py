"""The folder that `prepare` writes, and what it holds from earlier runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pivotalign_scale.errors import UserError
from pivotalign_scale.shards.files import is_junk
from pivotalign_scale.shards.manifest import MANIFEST, parse_manifest
from pivotalign_scale.sources.journal import JOURNAL, load_records


@contextmanager
def sole_writer(out: Path) -> Iterator[None]:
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


class Existing:
    """What is in OUT already, as seen from one source."""

    def __init__(self, out: Path, source: str, add: bool) -> None:
        path = out / MANIFEST
        self.manifest = parse_manifest(path.read_bytes(), str(out)) if path.exists() else None
        self.sources = self.manifest.sources if self.manifest else {}
        self.classes = self.manifest.classes if self.manifest else []
        if self.sources and source not in self.sources and not add:
            raise UserError(
                f"{out} was prepared from {', '.join(self.sources)}. "
                f"Pass --add to add {source} to it, or choose another OUT."
            )

        splits = (self.manifest.pool, self.manifest.evaluation) if self.manifest else ()
        listed = {shard.path for split in splits if split for shard in split.shards}
        journal = load_records(out)
        intact = [record for record in journal if record.is_intact(out)]
        self.own = [record for record in intact if record.source == source]
        """This source's shards, whether the manifest lists them or an interrupted run left them."""
        self.others = [record for record in intact if record.source != source and record.shard in listed]
        self.in_use = listed & {record.shard for record in intact}
        self.is_whole = self.in_use == listed

        lost = listed - self.in_use - {record.shard for record in journal if record.source == source}
        if lost and self.sources.keys() - {source}:
            raise UserError(
                f"{out / min(lost)} is missing or changed. Mend the set first, by preparing its source again."
            )
