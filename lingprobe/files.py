"""Output files that appear whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lingprobe.errors import InputError


def require_writable(folder: Path) -> None:
    """Fail now rather than after the work. Leaves nothing behind."""
    with _explained(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def require_writable_file(path: Path, inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    if path.is_dir():
        raise InputError(f"cannot write to {path}: it is a folder")
    if path.exists() and any(name and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise InputError(f"cannot write to {path}: it is one of the inputs")
    require_writable(path.parent)


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error
