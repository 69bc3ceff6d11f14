"""A bounded disk cache of remote bytes, shared by every process of a node."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from pivotalign_scale.errors import UserError
from pivotalign_scale.shards.files import replacing
from pivotalign_scale.shards.manifest import checksum

# In the order of eviction. A block is needed once a pass, a labelled image every few steps, an index always.
KINDS = ("blocks", "images", "sidecars")
FILL_AFTER_EVICTION = 0.9
LOCK_POLL_S = 0.005


class Cache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder = folder
        self.limit_bytes = limit_bytes

    def path(self, kind: str, key: str) -> Path:
        return self.folder / kind / key

    def read(self, kind: str, key: str, offset: int, length: int) -> bytes | None:
        try:
            with self.path(kind, key).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), length, offset)
        except FileNotFoundError:
            return None

    def read_or_fetch(self, kind: str, key: str, offset: int, length: int, fetch: Callable[[], bytes]) -> bytes:
        """Part of an entry. Of all the processes that miss it, one fetches and the others wait."""
        try:
            if (data := self.read(kind, key, offset, length)) is not None:
                return data
            with self._lock(checksum(key.encode())[:2]):  # 256 lock files serve any number of entries
                if (data := self.read(kind, key, offset, length)) is not None:
                    return data
                entry = fetch()
                self.add(kind, key, entry)
                return entry[offset : offset + length]
        except OSError as error:
            raise UserError(f"Cannot use the cache {self.folder}: {error}. Set data.cache_dir elsewhere.") from error

    def add(self, kind: str, key: str, entry: bytes) -> None:
        path, tally = self.path(kind, key), self.folder / "bytes-used"
        with self._lock("tally"):
            if path.exists():
                return
            path.parent.mkdir(exist_ok=True)
            used = int.from_bytes(tally.read_bytes()) if tally.exists() else self.limit_bytes
            if used + len(entry) > self.limit_bytes:
                used = self._evict(down_to=int(self.limit_bytes * FILL_AFTER_EVICTION) - len(entry))
            # The tally goes first: after a crash it is too high, which the next eviction corrects.
            for target, content in (tally, (used + len(entry)).to_bytes(8)), (path, entry):
                with replacing(target, durable=False) as file:
                    file.write(content)

    def forget(self, kind: str, key: str) -> None:
        with self._lock("tally"):
            self.path(kind, key).unlink(missing_ok=True)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / "locks" / name, poll_interval=LOCK_POLL_S)

    def _evict(self, down_to: int) -> int:
        """Remove the oldest entries of the most expendable kinds. Returns the bytes that remain."""
        entries = sorted(
            (rank, (status := path.stat()).st_mtime_ns, status.st_size, path)
            for rank, kind in enumerate(KINDS)
            for path in (self.folder / kind).glob("*")
        )
        used = sum(size for _, _, size, _ in entries)
        for _, _, size, path in entries:
            if used <= down_to:
                break
            path.unlink()
            used -= size
        return used
