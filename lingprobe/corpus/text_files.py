"""Reading users' text files."""

from pathlib import Path

from lingprobe.errors import InputError


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from error


def read_lines(path: str | Path) -> list[str]:
    """The lines that are not blank, without their padding."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]
