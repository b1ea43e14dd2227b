"""Datasets on the Hugging Face Hub. `datasets` finds a split's files and streams them to the usual readers."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from data.errors import DataError, check_choice, first_line, http_status
from data.read.archives import is_archive
from data.read.formats import READERS, format_of
from data.read.records import ReadSettings, Record
from data.read.sources import LocalSource, Source

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^/]+))?")


def open_source(
    path: object,
    settings: ReadSettings,
    validation: Source | None = None,
    cache_dir: Path | None = None,
    also: str | None = None,
) -> Source:
    """`owner/name` or `owner/name:subset` is on the Hub, unless it looks like a local file that is missing."""
    if path is None:
        return LocalSource(None, settings)
    if isinstance(path, list | dict) or path == "":
        raise DataError(f"{path!r} is not a path. Give a file, a folder, a glob or a Hub dataset (owner/name).")
    local = Path(str(path))
    match = HUB_NAME.fullmatch(str(path))
    if match and not local.parent.exists() and not format_of(local) and not is_archive(local.name):
        return HubSource(match["name"], settings.subset or match["subset"], settings)
    return LocalSource(str(path), settings, validation, cache_dir, also)


class HubSource(Source):
    """Touches the network only when it is read. The cursor pins the commit, so one store never mixes two."""

    streamed = True

    def __init__(self, repository: str, subset: str | None, settings: ReadSettings) -> None:
        check_choice("format", settings.format, (None, *READERS))
        self.repository, self.subset, self.settings = (
            repository,
            subset,
            replace(settings, split=settings.split or "train"),
        )
        self.commit: str | None = None
        self.files = []
        self.label = repository + (f":{subset}" if subset else "")
        self.name = repository.split("/")[1]

    def key(self, cache_dir: Path) -> dict[str, Any]:
        chosen = {key: getattr(self.settings, key) for key in ("split", "revision", "format")}
        return {"hub": self.repository, "subset": self.subset} | chosen | self.reading_key()

    def cursor(self) -> dict[str, Any]:
        return super().cursor() | {"commit": self.commit, "rules": self.settings.rules}

    def progress(self) -> tuple[float, str]:
        return self.file_number / len(self.files), f"file {self.file_number + 1:,} of {len(self.files):,}"

    def open_file(self, name: str) -> io.BufferedReader:
        return io.BufferedReader(_RemoteFile(name), buffer_size=1 << 16)

    def read(self, cursor: dict[str, Any] | None = None) -> Iterator[Record]:
        if cursor:  # a store goes on as it began
            self.settings = replace(self.settings, rules=cursor.get("rules", 1))
        commit = cursor["commit"] if cursor else self.commit
        if commit != self.commit or not self.files:
            self._find_files(commit)
        yield from super().read(cursor)

    def _find_files(self, commit: str | None) -> None:
        from datasets import load_dataset_builder
        from huggingface_hub import HfApi

        try:
            revision = self.settings.revision
            self.commit = commit or HfApi().dataset_info(self.repository, revision=revision).sha
            splits = load_dataset_builder(self.repository, self.subset, revision=self.commit).config.data_files
        except Exception as error:  # HTTP, offline and config errors share no base class
            _refuse_if_rate_limited(error)
            reason = " ".join(str(error).split())[:400] if type(error) is ValueError else first_line(error)
            raise DataError(
                f"{self.label} is not a local path, and the Hugging Face Hub did not give it:\n{reason}\n"
                "Check the name, data.subset, data.revision, the network and `hf auth login`, or set data.path=FILE."
            ) from error
        if self.settings.split not in splits:
            raise DataError(
                f"{self.label} has no split {self.settings.split}. Its splits: {', '.join(map(str, splits))}.\n"
                "Choose one with data.split, or with data.valid_split for data.valid_path."
            )
        self.files = list(splits[self.settings.split])
        for name in self.files:
            if self.format_of(name) in (None, "bin"):
                raise DataError(f"{name} cannot be streamed. Download the data, and set data.path to its files.")


def _refuse_if_rate_limited(error: Exception) -> None:
    if http_status(error) == HTTPStatus.TOO_MANY_REQUESTS:
        raise DataError(
            "The Hugging Face Hub limits how many requests you may make, and has refused one (HTTP 429).\n"
            "Run again in a few minutes to go on from where it stopped. `hf auth login` raises the limit."
        ) from error


class _RemoteFile(io.RawIOBase):
    """A Hub file, read by range requests that the client retries. If it gives up, the file is not to blame."""

    def __init__(self, url: str) -> None:
        from datasets.utils.file_utils import xopen

        self.url = url
        with self._downloading():
            self.file = xopen(url, "rb")

    @contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _refuse_if_rate_limited(error)
            raise DataError(
                f"The download of {self.url} failed: {first_line(error)}\nRun again to go on from where it stopped."
            ) from error

    def readinto(self, buffer: Any) -> int:
        with self._downloading():
            content = self.file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
