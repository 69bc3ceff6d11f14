"""Fetching bytes from http, S3 or GCS, with retries."""

import time
from typing import Any

import fsspec

from pivotalign_scale.errors import UserError, import_extra

# Only these reach fsspec, whose other protocols can start programs or write files.
MODULE_AND_EXTRA = {
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
}
RETRY_WAITS_S = (0.1, 0.5, 2.0, 6.0, 20.0)
SILENCE_LIMIT_S = 60


def is_url(location: str) -> bool:
    return "://" in location


def _filesystem(url: str) -> Any:
    scheme = url.partition("://")[0]
    if scheme not in MODULE_AND_EXTRA:
        raise UserError(f"Cannot read {url}: give a path, or a URL that starts with http, https, s3 or gs.")
    client = import_extra(*MODULE_AND_EXTRA[scheme])
    if not scheme.startswith("http"):
        return fsspec.filesystem(scheme)
    timeout = client.ClientTimeout(sock_connect=SILENCE_LIMIT_S, sock_read=SILENCE_LIMIT_S)
    return fsspec.filesystem(scheme, client_kwargs={"timeout": timeout, "trust_env": True})


def fetch(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """A file or a range of it. Raises FileNotFoundError, for the caller to say what is missing."""
    filesystem = _filesystem(url)
    waits = iter(RETRY_WAITS_S)
    while True:
        try:
            return filesystem.cat_file(url, start=start, end=end)
        except FileNotFoundError:
            raise
        except Exception as error:  # each client library has its own error types
            status = getattr(error, "status", None)
            if status == 416:  # the range starts past the end of the file
                return b""
            refused = isinstance(error, PermissionError) or status in (400, 401, 403)
            wait = next(waits, None)
            if refused or wait is None:
                raise UserError(
                    f"Cannot fetch {url}: {str(error) or type(error).__name__}. Check the address and your access."
                ) from error
            time.sleep(wait)
