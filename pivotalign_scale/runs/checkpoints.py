"""One checkpoint format for every back end and rank count.

`step-N/` holds a safetensors file from each rank and `index.json`. A file's keys are `name@start`: a run of the
flattened tensor `name`. The folder gets its name only when all of it is on disk.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pivotalign_scale.distributed import Piece, Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.io.atomic import check_visible, flush_to_disk, write_atomically, writing
from pivotalign_scale.runs import CHECKPOINTS, OWN_FOLDER

FORMAT = 1
OWN_FILE = re.compile(r"rank-\d{5}\.safetensors|index\.json|\.index\.json\.\w+\.partial")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        content = json.loads((folder / "index.json").read_bytes())
        if content["format"] > FORMAT:
            raise UserError(f"{folder} has checkpoint format {content['format']}. Upgrade pivotalign-scale to open it.")
        index = content["index"]
        if content["crc32"] != _index_checksum(index):
            raise ValueError("index.json has changed")
        self.step: int = index["step"]
        self.checksums: list[int] = index["checksums"]
        self.runs: dict[str, list[list[int]]] = index["runs"]
        self._files: dict[int, Any] = {}

    @property
    def world_size(self) -> int:
        return len(self.checksums)

    def verify(self, ranks: Ranks) -> None:
        """Check this rank's share of the files."""
        for writer in range(self.world_size)[ranks.share(self.world_size)]:
            path = _rank_file(self.folder, writer)
            if _checksum_of(path) != self.checksums[writer]:
                raise ValueError(f"{path.name} is truncated or changed")

    def read(self, name: str, start: int = 0, count: int | None = None) -> Tensor:
        """A run of the flattened tensor, touching only the files that hold it. By default, all of it."""
        stop = sum(length for _, _, length in self.runs[name]) if count is None else start + count
        parts = []
        for writer, first, length in self.runs[name]:
            low, high = max(start, first), min(stop, first + length)
            if low < high:
                if writer not in self._files:
                    self._files[writer] = safe_open(_rank_file(self.folder, writer), "pt")
                parts.append(self._files[writer].get_slice(f"{name}@{first}")[low - first : high - first])
        return torch.cat(parts)

    def check_fits(self, state: Mapping[str, Piece]) -> None:
        """The settings are the same, but a user's own method or backbone may have been edited."""
        sizes = {name: sum(length for _, _, length in runs) for name, runs in self.runs.items()}
        odd = [name for name in sizes if name not in state]
        for name, (tensor, _, replicated) in state.items():
            if tensor.numel() and (name not in sizes or (replicated and sizes[name] != tensor.numel())):
                odd.append(name)
        if odd:
            raise UserError(
                f"{self.folder} does not fit this job, as at {min(odd)}. The buffers and the layers that train "
                "must stay as they were. Undo that, or take the weights alone into a new run with model.init_from."
            )

    @torch.no_grad()
    def load_into(self, state: Mapping[str, Piece]) -> None:
        for name, (tensor, start, _) in state.items():
            if tensor.numel():
                tensor.copy_(self.read(name, start, tensor.numel()).view(tensor.shape))


class Checkpoints:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.ranks = folder, ranks

    def save(self, step: int, state: Mapping[str, Piece], keep: int) -> None:
        # Each step has its own draft: on NFS, another node could take a reused name for the last checkpoint's folder.
        ranks, final, draft = self.ranks, self.folder / f"step-{step:09}", self.folder / f"partial-{step:09}"
        # The ranks take turns at what they all hold.
        own = {
            name: piece
            for turn, (name, piece) in enumerate(sorted(state.items()))
            if piece.tensor.numel() and (not piece.replicated or turn % ranks.size == ranks.rank)
        }
        try:
            with ranks.together(), writing(final):
                if ranks.is_main:
                    self._remove_drafts()
                    draft.mkdir(parents=True, exist_ok=True)
            with ranks.together(), writing(final):
                check_visible(draft, ranks.rank)
                tensors = {f"{name}@{piece.start}": piece.tensor for name, piece in own.items()}
                write_tensors(file := _rank_file(draft, ranks.rank), tensors, flatten=True)
                flush_to_disk(file)
                checksum = _checksum_of(file)
            written = ranks.collect((checksum, {name: (p.start, p.tensor.numel()) for name, p in own.items()}))
            with ranks.together(), writing(final):
                if ranks.is_main:
                    _write_index(draft, step, written)
                    draft.rename(final)
                    flush_to_disk(self.folder)
                    for old in self._newest_first()[keep:]:
                        # Renamed before it is removed, so that a crash leaves no half checkpoint.
                        old.rename(old.with_name(f"partial-{old.name}"))
        finally:
            if ranks.is_main:
                self._remove_drafts()

    def newest(self) -> Checkpoint | None:
        """The newest good checkpoint, for a reader: it changes nothing."""
        return next((checkpoint for _, checkpoint in self._inspect() if checkpoint), None)

    def resume_point(self) -> Checkpoint | None:
        """The newest good checkpoint. Damaged ones above it are set aside, as the run will write their steps again."""
        damaged: list[Path] = []
        for folder, checkpoint in self._inspect():
            if checkpoint:
                for path in damaged if self.ranks.is_main else []:
                    aside = path.with_name(f"damaged-{path.name}")
                    _remove(aside)
                    path.rename(aside)
                return checkpoint
            damaged.append(folder)
        if damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or remove them to start again."
            )
        return None

    def _inspect(self) -> Iterator[tuple[Path, Checkpoint | None]]:
        for name in self.ranks.collect([folder.name for folder in self._newest_first()])[0]:
            folder, checkpoint, fault = self.folder / name, None, None
            try:
                checkpoint = Checkpoint(folder)
                checkpoint.verify(self.ranks)
            except (OSError, ValueError, KeyError, TypeError) as error:
                fault = str(error)
            faults = [fault for fault in self.ranks.collect(fault) if fault]
            if faults:
                self.ranks.say(f"Checkpoint {folder} is damaged ({faults[0]}); trying the one before it.")
            yield folder, None if faults else checkpoint

    def _remove_drafts(self) -> None:
        for draft in self.folder.glob("partial-*"):
            if OWN_FOLDER.fullmatch(draft.name):
                _remove(draft)

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob(CHECKPOINTS), reverse=True)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], *, flatten: bool = False) -> None:
    """They may lie on any device, in any layout, and share their memory."""
    plain, end = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, 0
    for name, one in sorted(plain.items(), key=lambda item: item[1].data_ptr()):
        # safetensors refuses tensors that overlap. Only those are copied, or a save would double the state's memory.
        own = one.clone() if one.data_ptr() < end else one
        end = max(end, one.data_ptr() + one.nbytes)
        plain[name] = own.flatten() if flatten else own
    try:
        save_file(plain, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _remove(folder: Path) -> None:
    """What someone else has put into a checkpoint stays, and so does one that they moved away and linked to."""
    with suppress(OSError):
        for file in [] if folder.is_symlink() else list(folder.iterdir()):
            if OWN_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}.safetensors"


def _write_index(folder: Path, step: int, written: list[tuple[int, dict[str, tuple[int, int]]]]) -> None:
    runs: dict[str, list[list[int]]] = {}
    for writer, (_, pieces) in enumerate(written):
        for name, (start, length) in pieces.items():
            runs.setdefault(name, []).append([writer, start, length])
    index = {"step": step, "checksums": [checksum for checksum, _ in written], "runs": runs}
    content = {"format": FORMAT, "crc32": _index_checksum(index), "index": index}
    write_atomically(folder / "index.json", json.dumps(content).encode())


def _index_checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index).encode())
