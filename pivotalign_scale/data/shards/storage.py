"""Reading a range of a shard: from a disk, or from a URL through the node's disk cache."""

import fcntl
import os
import re
import resource
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote
from urllib.request import getproxies

import fsspec

from pivotalign_scale.errors import UserError, import_extra

# Only these reach fsspec, whose other protocols can start programs or write files.
MODULE_AND_EXTRA = {
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
    "hf": ("aiohttp", "http"),
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
}
HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<path>.+)")
RETRY_WAITS_S = (0.1, 0.5, 2.0, 6.0, 10.0, 10.0)
SILENCE_LIMIT_S = 60
REQUESTS_AT_ONCE = 64
REFUSALS = (400, 401, 403)
PAST_THE_END = 416
USUAL_OPEN_FILES = 1024

_connecting = threading.Lock()
_without_credentials: set[str] = set()


class Outage(UserError):
    """Storage has failed in a way that may pass."""


def is_url(location: str) -> bool:
    return "://" in location


def read_whole(location: str) -> bytes:
    return fetch(location) if is_url(location) else Path(location).read_bytes()


def fetch(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """A file or a range of it. Raises FileNotFoundError, for the caller to say what is missing."""
    scheme = url.partition("://")[0]
    if scheme not in MODULE_AND_EXTRA:
        raise UserError(f"Cannot read {url}: give a path, or a URL that starts with http, https, s3, gs or hf.")
    address = _hub_address(url) if scheme == "hf" else url
    waits = iter(RETRY_WAITS_S)
    while True:
        unsigned = scheme in _without_credentials
        try:
            with _connecting:
                filesystem = _filesystem(scheme, unsigned, os.getpid())
            if address.startswith("http") and end and end > (start or 0):
                # As a header, or fsspec would discard the whole file that a server without ranges sends.
                return filesystem.cat_file(address, headers={"Range": f"bytes={start or 0}-{end - 1}"})
            return filesystem.cat_file(address, start=start, end=end)
        except FileNotFoundError, UserError:
            raise
        except Exception as error:  # each client library has its own error types
            if type(error).__name__ == "NoCredentialsError" and not unsigned:
                _without_credentials.add(scheme)  # The bucket may be public. gcsfs tries that by itself.
                continue
            if (status := _status(error)) == PAST_THE_END:
                return b""
            problem = f"Cannot fetch {url}: {str(error) or type(error).__name__}."
            if status in REFUSALS:
                advice = "No credentials were found." if unsigned else "Check the address and your access."
                raise UserError(f"{problem} {advice}") from error
            if (wait := next(waits, None)) is None:
                raise Outage(f"{problem} Check the address and the server.") from error
            time.sleep(wait)


@cache
def _filesystem(scheme: str, unsigned: bool, _process: int) -> Any:
    """One for all the threads of a process, so that they share its connections."""
    client = import_extra(*MODULE_AND_EXTRA[scheme])
    if scheme == "s3":
        settings = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"config_kwargs": {"max_pool_connections": REQUESTS_AT_ONCE} | settings}
        return fsspec.filesystem(scheme, **options | ({"anon": True} if unsigned else {}))
    timeout = import_extra("aiohttp", "http").ClientTimeout(sock_connect=SILENCE_LIMIT_S, sock_read=SILENCE_LIMIT_S)
    if client.__name__ == "gcsfs":
        return fsspec.filesystem(scheme, requests_timeout=timeout)
    # aiohttp looks these up anew for each request, which doubles its cost.
    proxy_or_login = bool(getproxies()) or Path(os.environ.get("NETRC", "~/.netrc")).expanduser().is_file()
    session = {"timeout": timeout, "trust_env": proxy_or_login}
    if scheme == "hf" and (token := import_module("huggingface_hub").get_token()):
        session["headers"] = {"Authorization": f"Bearer {token}"}  # aiohttp drops it when sent on to another host.
    return fsspec.filesystem("https", client_kwargs=session, retries=0)  # `fetch` retries, for every scheme.


def _hub_address(url: str) -> str:
    """The Hub's own file system would look each file up before it reads a range, which doubles the requests."""
    from huggingface_hub import hf_hub_url

    if not (file := HUB_FILE.fullmatch(url)):
        raise UserError(
            f"Cannot read {url}: write it like hf://datasets/OWNER/NAME/FOLDER or .../NAME@REVISION/FOLDER."
        )
    try:
        revision = file["revision"] and unquote(file["revision"])
        return hf_hub_url(file["repository"], file["path"], repo_type="dataset", revision=revision)
    except ValueError as error:
        raise UserError(f"Cannot read {url}: {error}") from error


def _status(error: Exception) -> int | None:
    """The HTTP status, wherever the client has put it."""
    if isinstance(answer := getattr(error.__cause__, "response", None), dict):  # s3fs
        return answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs keeps only the words
        return 403
    if str(error).startswith("Bad Request"):
        return 400
    return getattr(error, "status", None) or getattr(error, "code", None)


class Span(NamedTuple):
    """A range of a shard's bytes."""

    location: str
    start: int
    end: int


def damaged(location: str, problem: str) -> UserError:
    return UserError(f"{location} {problem}. Restore it, or run `pivotalign prepare` again to mend the set.")


class _OpenShard:
    """A descriptor that closes when the last reader lets go of it."""

    descriptor = -1

    def __init__(self, location: str) -> None:
        self.descriptor = os.open(location, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class LocalShards:
    """Shards stay open, as an open costs a parallel file system far more than a read. Threads share the descriptors."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._open = lru_cache(_room_for_open_files(count))(_OpenShard)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalShards, (self._count,)

    def check_size(self, location: str, expected: int) -> None:
        try:
            size = Path(location).stat().st_size
        except OSError as error:
            raise damaged(location, "is missing") from error
        if size != expected:
            problem = "truncated" if size < expected else "changed"
            raise damaged(location, f"is {problem}: {size:,} bytes, not {expected:,}")

    def read(self, span: Span) -> bytes:
        try:
            shard = self._open(span.location)
            return os.pread(shard.descriptor, span.end - span.start, span.start)
        except (FileNotFoundError, PermissionError) as error:
            raise damaged(span.location, f"cannot be read: {error.strerror}") from error
        except OSError as error:
            self._open.cache_clear()  # When a network file system comes back, its old descriptors are stale.
            raise Outage(f"{span.location} cannot be read: {error.strerror}.") from error


def _room_for_open_files(count: int) -> int:
    """Raise this process's limit if need be, and leave half of it to others."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(USUAL_OPEN_FILES, 2 * count)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return count
    with suppress(ValueError):  # macOS has a further limit of its own
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    return min(count, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)


# In the order of eviction. A block is needed once a pass, a labelled image every few steps, an index always.
KINDS = ("blocks", "images", "sidecars")
# data.cache_dir may hold folders of these names already. Only what is named like an entry is ever evicted.
KEY = re.compile(r"[0-9a-f]{16}|\w+-\d+-\d+-\d+")
FILL_AFTER_EVICTION = 0.9
SHARE_OF_FREE_SPACE = 0.5
# A process reserves this share of the cache at a time, so that processes seldom meet at the counter's lock.
SHARE_RESERVED = 0.001


class Cache:
    """A bounded disk cache of remote bytes, shared by every process and thread of a node.

    An image's key ends in `-START-END`, which gives its size. Entries can be damaged, so check what is read.
    """

    def __init__(self, cache_dir: str | Path | None = None, cache_gb: float | None = None) -> None:
        self._cache_dir = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
        self._cache_gb = cache_gb
        self._reserved, self._reserving = 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._cache_dir, self._cache_gb)

    @cached_property
    def folder(self) -> Path:
        if self._cache_dir is not None:
            return self._cache_dir / "shards"
        # A cluster's home folders are on the network, and /tmp may be memory.
        own = Path(os.environ.get("TMPDIR") or "/var/tmp") / f"pivotalign-{os.getuid()}"
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
        if own.lstat().st_uid != os.getuid():
            raise PermissionError(f"{own} belongs to another user")
        return own / "shards"

    @cached_property
    def limit_bytes(self) -> int:
        if self._cache_gb is not None:
            return int(self._cache_gb * 1e9)
        with self._counter() as counter:
            return int(SHARE_OF_FREE_SPACE * (shutil.disk_usage(self.folder).free + int.from_bytes(counter.read())))

    def read(self, kind: str, key: str, offset: int, length: int) -> bytes | None:
        try:
            with (self.folder / kind / key).open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), length, offset)
        except FileNotFoundError:
            return None
        return data if len(data) == length else None  # Short while it is written, or if its writer was killed.

    def read_or_fetch(self, kind: str, key: str, offset: int, length: int, fetch: Callable[[], bytes]) -> bytes:
        """Part of an entry. Of all that miss it, one fetches and the others wait."""
        try:
            if (data := self.read(kind, key, offset, length)) is not None:
                return data
            with _locked(self.folder / kind / key) as file:
                if len(data := os.pread(file.fileno(), length, offset)) == length:
                    return data
                self._write(file, entry := fetch())
                return entry[offset : offset + length]
        except OSError as error:
            raise UserError(f"Cannot use the cache of remote shards: {error}. Set data.cache_dir elsewhere.") from error

    def add(self, kind: str, key: str, entry: bytes) -> None:
        """Unless it is there, or is being fetched."""
        with suppress(BlockingIOError), _locked(self.folder / kind / key, fcntl.LOCK_NB) as file:
            if os.fstat(file.fileno()).st_size < len(entry):
                self._write(file, entry)

    def forget(self, kind: str, key: str) -> None:
        (self.folder / kind / key).unlink(missing_ok=True)

    def _write(self, file: BinaryIO, entry: bytes) -> None:
        # The reservation goes first: after a crash the counter is too high, which the next eviction corrects.
        with self._reserving:
            amount = 0 if self._reserved >= len(entry) else max(len(entry), int(SHARE_RESERVED * self.limit_bytes))
            self._reserved += amount - len(entry)
        if amount:
            self._reserve(amount)
        file.write(entry)

    def _reserve(self, amount: int) -> None:
        """Whoever overfills the cache evicts, and holds up nobody else while it does."""
        limit = self.limit_bytes
        keep = max(0, int(limit * FILL_AFTER_EVICTION) - amount)
        with self._counter() as counter:
            used = int.from_bytes(counted) if (counted := counter.read()) else limit
            full = used + amount > limit
            os.pwrite(counter.fileno(), ((keep if full else used) + amount).to_bytes(8), 0)
        if full:
            spare = keep - self._evict(down_to=keep)
            with self._counter() as counter:
                os.pwrite(counter.fileno(), max(0, int.from_bytes(counter.read()) - spare).to_bytes(8), 0)

    def _counter(self) -> Any:
        return _locked(self.folder / "bytes-used")

    def _evict(self, down_to: int) -> int:
        """Remove the oldest entries of the most expendable kinds. Returns the bytes that remain."""
        # Nearly all entries are images, which are seldom evicted. So they are counted by their names alone.
        spans = (name.rsplit("-", 2)[1:] for name in self._names("images"))
        image_bytes = sum(int(end) - int(start) for start, end in spans)
        entries = {kind: self._oldest_first(kind) for kind in KINDS if kind != "images"}
        used = image_bytes + sum(size for listed in entries.values() for _, size, _ in listed)
        for kind in KINDS:
            if used > down_to and kind not in entries:
                entries[kind] = self._oldest_first(kind)
            for _, size, name in entries.get(kind, []):
                if used <= down_to:
                    break
                self.forget(kind, name)
                used -= size
        return used

    def _names(self, kind: str) -> list[str]:
        (folder := self.folder / kind).mkdir(exist_ok=True)
        return [name for name in os.listdir(folder) if KEY.fullmatch(name)]  # noqa: PTH208

    def _oldest_first(self, kind: str) -> list[tuple[int, int, str]]:
        entries = []
        for name in self._names(kind):
            with suppress(FileNotFoundError):
                status = (self.folder / kind / name).stat()
                if status.st_size:  # An empty one is being fetched.
                    entries.append((status.st_mtime_ns, status.st_size, name))
        return sorted(entries)


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[BinaryIO]:
    """The file, created if need be, for this thread alone. The kernel frees the lock of a process that dies."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        yield file


class RemoteShards:
    """One range request a block, or an image, through the node's cache."""

    def __init__(self, cache: Cache, key_prefixes: dict[str, str]) -> None:
        self.cache, self.key_prefixes = cache, key_prefixes

    def read(self, image: Span, block: Span, scattered: bool, blocks_of_shard: Callable[[], list[Span]]) -> bytes:
        """`image` is any part of `block`, or all of it."""

        def part_of(span: Span) -> tuple[str, int, int]:
            return self._key(span), image.start - span.start, image.end - image.start

        def alone() -> bytes:
            return self.cache.read("blocks", *part_of(block)) or self._fetch(image, blocks_of_shard)

        if scattered:
            return self.cache.read_or_fetch("images", *part_of(image), alone)
        return self.cache.read_or_fetch("blocks", *part_of(block), lambda: self._fetch(block, blocks_of_shard))

    def forget(self, image: Span, block: Span) -> None:
        self.cache.forget("images", self._key(image))
        self.cache.forget("blocks", self._key(block))

    def _key(self, span: Span) -> str:
        return f"{self.key_prefixes[span.location]}-{span.start}-{span.end}"

    def _fetch(self, span: Span, blocks_of_shard: Callable[[], list[Span]]) -> bytes:
        try:
            data = fetch(*span)
        except FileNotFoundError as error:
            raise damaged(span.location, "is missing") from error
        if len(data) == span.end - span.start:
            return data
        # A server without range support (python -m http.server) sends the whole shard: keep all of it.
        blocks = blocks_of_shard()
        if len(data) < blocks[-1].end:
            raise damaged(span.location, "is truncated")
        for block in blocks:
            self.cache.add("blocks", self._key(block), data[block.start : block.end])
        return data[span.start : span.end]
