"""The files that lingprobe stores. They appear whole or not at all, and any failure names the file and its cause.

The command line imports this before it parses its arguments, so torch is imported only where it is used.
"""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from lingprobe.utils.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

DRAFT_SUFFIX = ".part"
_IN_A_FOLDER = ("results.csv", "probes.safetensors")


def require_writable(folder: Path) -> None:
    """Fail now rather than after the work. Leaves nothing behind."""
    with _writing_to(folder):
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def require_writable_file(path: Path, inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    if os.path.isdir(path):
        raise InputError(f"cannot write to {path}: it is a folder")
    # A folder that is read stands for the files of a report in it.
    files = [file for name in inputs if name for file in (Path(name), *(Path(name, own) for own in _IN_A_FOLDER))]
    if os.path.exists(path) and any(os.path.exists(file) and path.samefile(file) for file in files):
        raise InputError(f"cannot write to {path}: it is one of the inputs")
    with _writing_to(path):
        if not _is_a_stream(path):
            require_writable(path.resolve().parent)


def write_whole(path: Path, content: bytes) -> None:
    with _writing_to(path):
        if _is_a_stream(path):
            path.write_bytes(content)
            return
        with drafted(path) as draft:
            draft.write_bytes(content)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a place to write, which becomes `path` once it is safely on the disk."""
    with _writing_to(path):
        path = path.resolve()  # a link keeps pointing to the file
        draft = path.with_name(f".{uuid.uuid4().hex}{DRAFT_SUFFIX}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `folder` once all are written."""
    with _writing_to(folder):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".", suffix=DRAFT_SUFFIX, dir=folder) as stage:
                yield Path(stage)
                _move_all(Path(stage), folder)
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def new_folder(choices: Iterable[Path]) -> Iterator[Path]:
    """Yields the first that does not exist. Making it is the test, so two processes never get the same one."""
    for folder in choices:
        with _writing_to(folder), suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


def _move_all(source: Path, target: Path) -> None:
    try:
        for file in sorted(source.iterdir()):
            file.replace(target / file.name)
    except KeyboardInterrupt:  # to stop here would leave the files of two runs side by side
        _move_all(source, target)
        raise


def _is_a_stream(path: Path) -> bool:
    """Such as a pipe or /dev/stdout, which must not be replaced."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error


def write_tensors(path: Path, kind: str, version: str, tensors: dict[str, "Tensor"], facts: dict[str, str]) -> None:
    """As a safetensors file that names its format and its version."""
    from safetensors.torch import save

    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_whole(path, save(on_host, facts | {"format": kind, "format_version": version}))


def read_tensors(path: Path, kind: str, newest: str, otherwise: str) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The tensors and the metadata, of any version up to `newest`. `otherwise` says what is wrong with another kind."""
    try:
        with safe_open(path, framework="pt") as file:
            facts, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error
    if facts.get("format") != kind:
        raise InputError(f"{path} {otherwise}")
    if (found := facts.get("format_version")) not in [str(own + 1) for own in range(int(newest))]:
        raise InputError(f"{path} has format version {found}, but this lingprobe reads up to {newest}; upgrade it")
    return tensors, facts
