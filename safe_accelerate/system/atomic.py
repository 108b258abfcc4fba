"""Changes files atomically, so that a reader sees either the old content or the new."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str, overwrite: bool = True) -> None:
    """Writes the text to a temporary file, and renames that to `path`. It does not fsync.

    With `overwrite=False`, it raises FileExistsError if `path` exists or another process is writing it.
    """
    draft = Path(f"{path}.{os.urandom(4).hex()}.part" if overwrite else f"{path}.part")
    with draft.open("x", encoding="utf-8") as file:
        try:
            if not overwrite and path.exists():
                raise FileExistsError(path)
            file.write(text)
            file.flush()
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
