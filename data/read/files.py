"""Finding the data among the files of a folder, a glob or an archive."""

# Paths are strings here: pathlib takes several times as long over 100,000 files.
# ruff: noqa: PTH100, PTH112, PTH118, PTH119, PTH120, PTH123, PTH207

import glob
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import filterfalse
from pathlib import Path

from data.cache import cache_folder
from data.errors import DataError, say_once
from data.read.archives import Archive, Member, is_archive
from data.read.formats import FORMATS, format_of, suffix_of
from data.read.records import ReadSettings
from data.read.splits import WORDS
from data.read.streams import BYTE_ORDER_MARKS as BYTE_ORDER_MARKS
from data.read.streams import COMPRESSED, HEAD_BYTES, READ_ERRORS, decoded, decompressed, is_binary

__all__ = ["COMPRESSED", "FORMATS", "READ_ERRORS", "Listing", "decoded", "decompressed", "find_files", "format_of"]

HIDDEN = (".", "__MACOSX")
# Files that describe the data and are not part of it.
NOTES = re.compile(
    r"(README|LICEN[CS]E|COPYING|(SHA\d+|MD5)SUMS)([-_.].*)?|(?i:(readme|licen[cs]e|copying)([-_]\w\w)*(\.(txt|md|rst))?)"
)
METADATA = re.compile(
    r"(dataset_(info|infos|dict)|config|state|meta(data)?|croissant|special_tokens_map"
    r"|(.*[-_.])?tokenizer(_config)?)\.json"
)
RUN_FILES = re.compile(r"(metrics|samples|summary|config|tokenizer|eval|loss|code)\b.*|(checkpoints|wandb)/.*")
UNKNOWN = "of an unknown type"
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def refuse_pointer(name: str, head: bytes) -> None:
    if LFS_POINTER in head[: len(LFS_POINTER) + 3]:
        raise DataError(f"{name} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.")


class Listing:
    """The data files of a file, folder or glob in the order of their names, and what is left out, by reason."""

    def __init__(self, pattern: str, settings: ReadSettings, cache_dir: Path) -> None:
        self.pattern, self.settings, self.first_rules = pattern, settings, settings.rules == 1
        self.left_out: dict[str, list[str]] = {}
        self.members: dict[str, tuple[Archive, Member]] = {}  # the files that lie in archives
        path = Path(pattern).expanduser()
        if path.exists() and not path.is_file() and not path.is_dir():
            raise DataError(f"{pattern} is a pipe or a device. Save its text to a file first.")
        named = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not named:
            raise DataError(f"{pattern} does not exist. Give a file, a folder, a glob or a Hub dataset (owner/name).")
        self.root = next(each for each in (path, *path.parents) if each.is_dir())
        self.real = self._walk([str(each) for each in named])
        self.files = list(self.real)
        if not path.is_file():
            self._leave_out_our_own(cache_dir)
        if not self.first_rules:
            self._open_archives({str(each) for each in named}, cache_dir)
        self.found = set(self.files)
        self._leave_out_what_is_not_data()

    def leave_out(self, reason: str, unwanted: Callable[[str], object], unless_all: bool = False) -> None:
        gone = [file for file in self.files if unwanted(file)]
        if gone and not (unless_all and len(gone) == len(self.files)):
            self.left_out.setdefault(reason, []).extend(gone)
            self.files = list(filterfalse(set(gone).__contains__, self.files))

    def _walk(self, named: list[str]) -> dict[str, str]:
        """Each file's real path, by its name. Links are followed last, so that a folder goes by its own name."""
        real: dict[str, str] = {}
        root = os.path.realpath(self.root)
        seen = {str(parent) for parent in Path(root).parents}
        waiting = deque((name, os.path.realpath(name), os.path.isdir(name)) for name in named)
        waiting = deque(sorted(waiting, key=lambda entry: os.path.abspath(entry[0]) != entry[1]))
        while waiting:
            name, target, is_folder = waiting.popleft()
            if not is_folder:
                real[name] = target
            elif self.first_rules or target not in seen:
                seen.add(target)
                for child, is_link, is_folder in self._children(name):
                    path = child if name == "." else os.path.join(name, child)
                    if is_link:
                        waiting.append((path, os.path.realpath(path), os.path.isdir(path)))
                    else:
                        waiting.appendleft((path, os.path.join(target, child), is_folder))
        return dict(sorted(real.items(), key=lambda item: item[0].split("/")))

    def _children(self, name: str) -> Iterator[tuple[str, bool, bool]]:
        """(name, whether it is a link, whether it is a folder). `save_to_disk` says which of its files count."""
        with os.scandir(name) as scan:
            entries = {entry.name: entry for entry in scan if not entry.name.startswith(HIDDEN)}
        wanted, split = list(entries), self.settings.split or "train"
        if "dataset_dict.json" in entries:
            splits = json.loads(Path(name, "dataset_dict.json").read_bytes())["splits"]
            if split not in splits:
                raise DataError(f"{name} has the splits {', '.join(splits)}, and no {split}. Give one split's folder.")
            told_apart = self.settings.split and not self.first_rules  # by their folders' names, as other files are
            wanted = [each for each in splits if each == split or (told_apart and each in WORDS)]
        elif {"state.json", "dataset_info.json"} <= entries.keys():
            wanted = [file["filename"] for file in json.loads(Path(name, "state.json").read_bytes())["_data_files"]]
        for child in wanted:
            entry = entries.get(child)
            yield child, entry is None or entry.is_symlink(), bool(entry and entry.is_dir(follow_symlinks=False))

    def _leave_out_our_own(self, cache_dir: Path) -> None:
        """A run or a cache inside the data's folder would change the data with every start."""
        root = str(self.root)

        def is_run(folder: str) -> bool:
            has = [Path(folder, name).exists() for name in ("config.yaml", ".lock", "metrics.jsonl", "summary.json")]
            return (has[0] or has[1]) and sum(has) > 1

        @cache
        def in_run(folder: str) -> bool:
            return folder not in (root, "", "/") and (is_run(folder) or in_run(os.path.dirname(folder)))

        self.leave_out("of a run", lambda file: in_run(os.path.dirname(file)))
        if is_run(root):
            self.leave_out("of a run", lambda file: RUN_FILES.fullmatch(os.path.relpath(file, root)))
        ours = re.compile(re.escape(os.path.realpath(cache_dir)) + "/(tokens|tokenizers|digests)/[0-9a-f]{32}")
        self.leave_out("of the cache", lambda file: ours.match(self.real[file]))

    def _open_archives(self, named: set[str], cache_dir: Path) -> None:
        """An archive beside other data may have been unpacked there, so it is read only if it was named."""
        archives = set(filter(is_archive, self.files))
        others = (file for file in self.files if file not in archives and not _describes(file))
        if archives and any(self.settings.format or format_of(file) for file in others):
            self.leave_out("an archive beside other data", lambda file: file in archives and file not in named)
        files = []
        for file in self.files:
            if file not in archives:
                files.append(file)
                continue
            refuse_pointer(file, _head(file))
            archive = Archive(file, cache_dir)
            archive.close()
            for member in archive.members:
                if not any(part.startswith(HIDDEN) for part in member.name.split("/")):
                    files.append(name := f"{file}/{member.name}")
                    self.members[name], self.real[name] = (archive, member), f"{self.real[file]}/{member.name}"
        self.files = files

    def _leave_out_what_is_not_data(self) -> None:
        forced, count = self.settings.format, len(self.files)
        if not forced:
            self.leave_out(
                UNKNOWN, lambda file: not format_of(file) or (self.first_rules and suffix_of(file) == ".npy")
            )
        if self.first_rules:
            if not forced and any(format_of(file) != "text" for file in self.files):
                self.leave_out(
                    "about the data", lambda file: Path(file).stem.lower() in ("readme", "license", "licence")
                )
        else:
            self.leave_out("about the data", _describes, unless_all=True)
            if forced == "text" and not (self.settings.encoding or "").lower().startswith(("utf-16", "utf-32")):
                self.leave_out(
                    "binary", lambda file: format_of(file) != "text" and self._is_binary(file), unless_all=True
                )
            if forced == "bin":
                self.leave_out("an index", lambda file: file.endswith(".idx"))
            first: dict[str, str] = {}
            for file in sorted(self.files, key=lambda file: os.path.abspath(file) != self.real[file]):  # links last
                first.setdefault(self.real[file], file)
            self.leave_out("a link to another", lambda file: first[self.real[file]] != file)
        if not self.files:
            raise DataError(
                f"{self.pattern} is not, and does not hold, a file of a known type: {' '.join(sorted(FORMATS))}.\n"
                "If only the name is unusual, give the type, as in data.format=text or data.format=jsonl."
            )
        # The index of a Megatron file is read with it.
        unknown = self.left_out[UNKNOWN] = [
            file
            for file in self.left_out.get(UNKNOWN, ())
            if not (file.endswith(".idx") and file[:-3] + "bin" in self.found)
        ]
        self.mostly_unknown = 2 * sum(not _describes(file) for file in unknown) > count

    def _is_binary(self, file: str) -> bool:
        return self.members[file][1].binary if file in self.members else is_binary(_head(file))

    def report(self) -> None:
        reasons = {reason: files for reason, files in self.left_out.items() if files}
        if reasons:
            each = (
                f"{len(files):,} {reason} ({Path(files[0]).name}{', ...' * (len(files) > 1)})"
                for reason, files in reasons.items()
            )
            say_once(f"{self.pattern}: leaving out {sum(map(len, reasons.values())):,} file(s): {', '.join(each)}")
        if self.mostly_unknown:
            advice = "For code or other text, set data.format=text."
            say_once(f"Warning: most files of {self.pattern} are left out. {advice}")


def _describes(file: str) -> bool:
    name = os.path.basename(file)
    return bool(METADATA.fullmatch(name.lower()) or (NOTES.fullmatch(name) and format_of(name) in (None, "text")))


def _head(file: str) -> bytes:
    with open(file, "rb") as raw:
        try:
            return decompressed(raw).read(HEAD_BYTES)
        except READ_ERRORS:  # the reader will name the damage
            return b""


def find_files(pattern: str, split: str, forced_format: str | None) -> list[Path]:
    """The data files of a file, folder or glob, of all the splits that their names may give."""
    listing = Listing(pattern, ReadSettings(split=split, format=forced_format), cache_folder(None))
    listing.report()
    return [Path(file) for file in listing.files]
