"""Write an export whole or not at all, and only one at a time to a path."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from capstan.refusal import Refusal, say

PARTIAL, LOCK = ".partial-", ".lock"


@contextmanager
def staged(out: Path, is_file: bool) -> Iterator[Path]:
    """A hidden folder whose files move into the folder `out`, or beside the file `out`, if all goes well.

    If not, nothing is left behind. What a killed export has left, the next one removes.
    """
    _require_unused(out, is_file)
    folder = out.parent if is_file else out
    staging = folder / (PARTIAL + (out.name if is_file else "export"))
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    staging.mkdir(parents=True, exist_ok=True)
    with _locked(staging, out):
        try:
            _require_unused(out, is_file)  # another export may have ended meanwhile
            for stale in [] if is_file else set(folder.glob(f"{PARTIAL}*")) - {staging}:
                with _locked(stale, out):
                    shutil.rmtree(stale)
            files = staging / "files"
            shutil.rmtree(files, ignore_errors=True)
            files.mkdir()
            yield files
            for file in list(files.iterdir()):
                file.rename(folder / file.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            for each in made:
                with suppress(OSError):  # it holds an export
                    each.rmdir()


def _require_unused(out: Path, is_file: bool) -> None:
    if not out.exists():
        return
    if is_file or not out.is_dir() or any(not entry.name.startswith(PARTIAL) for entry in out.iterdir()):
        free = "a new file" if is_file else "a new or empty folder"
        raise Refusal(f"{out} is in use, and export overwrites nothing. Set out to {free}.")


def _locked(staging: Path, out: Path) -> IO[str]:
    """An open file whose lock ends when it is closed, or with its process."""
    file = (staging / LOCK).open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise Refusal(f"Another export is writing {out}. Wait for it, or set out to another path.") from None
    except OSError:
        say(f"Warning: this file system has no locks, so nothing keeps a second export out of {out}.")
    return file
