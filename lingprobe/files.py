"""Output files that appear whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lingprobe.errors import InputError

DRAFT_SUFFIX = ".part"
_IN_A_FOLDER = ("results.csv", "probes.safetensors")


def require_writable(folder: Path) -> None:
    """Fail now rather than after the work. Leaves nothing behind."""
    with _explained(folder):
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
    with _explained(path):
        if not _is_a_stream(path):
            require_writable(path.resolve().parent)


def write_whole(path: Path, content: bytes) -> None:
    with _explained(path):
        if _is_a_stream(path):
            path.write_bytes(content)
            return
        with drafted(path) as draft:
            draft.write_bytes(content)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a place to write, which becomes `path` once it is safely on the disk."""
    with _explained(path):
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
    with _explained(folder):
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
        with _explained(folder), suppress(FileExistsError):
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
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error
