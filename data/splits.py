"""Which split a file belongs to, by its name or its folder's. The words are those that `datasets` knows."""

import os
import re
from collections.abc import Sequence

from data.errors import DataError
from data.readers import format_of

WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
BETWEEN = "[-._ 0-9]"


def usual_name(split: str) -> str:
    return WORDS.get(split.lower(), split.lower())


def name_splits(files: Sequence[str], asked: Sequence[str | None]) -> dict[str | None, list[str]]:
    """The files of each split, and under None those that name none. `asked` may add splits with other names.

    A folder's name comes before a file's. In a collection of texts, `the test of time.txt` and `src/eval.c` name no
    split: there the words count if half of the files have one, or else only as a whole name at the top.
    """
    own = [re.escape(split.lower()) for split in asked if split and split.lower() not in WORDS]
    word = re.compile(f"(?:^|(?<={BETWEEN}))({'|'.join([*own, *WORDS])})(?={BETWEEN}|$)")
    whole = re.compile(rf"{word.pattern}({BETWEEN}|of)*(\..*)?")
    root = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    paths = [file[root:].lower().split("/") for file in files]
    found = [next((usual_name(words[-1]) for part in path if (words := word.findall(part))), None) for path in paths]
    deliberate = 2 * found.count(None) <= len(files)
    splits: dict[str | None, list[str]] = {}
    for file, path, split in zip(files, paths, found, strict=True):
        if split and not deliberate:
            format = format_of(file)
            split = None if format is None or (format == "text" and not whole.fullmatch(path[0])) else split
        splits.setdefault(split, []).append(file)
    # Beside a deliberate division, other files are something else, such as the text that it was made from.
    if None in splits and not (deliberate and "train" in splits and len(splits) > 2):
        training = {*splits.pop(None), *splits.get("train", ())}
        splits["train"] = [file for file in files if file in training]
    return splits


def choose_split(splits: dict[str | None, list[str]], wanted: str, pattern: str) -> list[str]:
    """Files that are all of one split are taken whatever it is: `data.valid_path=test/` means those."""
    if len(splits) == 1:
        return next(iter(splits.values()))
    if usual_name(wanted) not in splits:
        raise DataError(
            f"{pattern} has the splits {', '.join(filter(None, splits))}, and no {wanted}.\nChoose one with "
            "data.split, or with data.valid_split for data.valid_path. null takes every file, whatever its name."
        )
    return splits[usual_name(wanted)]
