"""Which split a file belongs to, by its name or its folder's. The words are those that `datasets` knows."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from data.errors import DataError
from data.read.formats import format_of

WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
BETWEEN = "[-._ 0-9]"


def usual_name(split: str) -> str:
    return WORDS.get(split.lower(), split.lower())


def name_splits(
    files: Sequence[str], asked: Sequence[str | None], any_text: bool = False
) -> tuple[dict[str | None, list[str]], dict[str, str]]:
    """The files of each split, with those of none under None; and the split words that were taken to mean nothing.

    `asked` may add splits with other names. A folder's name comes before a file's, and names that differ only in the
    word come before both. `the test of time.txt` among other texts names no split, nor does `src/eval.c` among
    `any_text`.
    """
    own = [re.escape(split.lower()) for split in asked if split and split.lower() not in WORDS]
    word = re.compile(f"(?:^|(?<={BETWEEN})|(?<==))({'|'.join([*own, *WORDS])})(?:set)?(?={BETWEEN}|$)")
    whole = re.compile(rf"{word.pattern}({BETWEEN}|of)*(\..*)?")
    root = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    paths = [file[root:].lower().split("/") for file in files]
    named = [list(_words(path, word)) for path in paths]
    siblings = defaultdict(set)
    for place, split in chain.from_iterable(named):
        siblings[place].add(split)
    divided = {place for place, splits in siblings.items() if "train" in splits and len(splits) > 1}
    deliberate = 2 * named.count([]) <= len(files)
    is_code = any_text and not all(named) and not all(map(format_of, files))

    splits: dict[str | None, list[str]] = {}
    ignored = {}
    for file, path, words in zip(files, paths, named, strict=True):
        place, found = min(words, key=lambda each: each[0] not in divided, default=((), ""))
        format = format_of(file)
        clear = deliberate or place in divided or (format and (format != "text" or whole.fullmatch(path[0])))
        if found and (is_code or not clear):
            ignored[file], found = found, ""
        splits.setdefault(found or None, []).append(file)
    # Beside a deliberate division, other files are something else, such as the text that it was made from.
    if None in splits and not (deliberate and "train" in splits and len(splits) > 2):
        training = {*splits.pop(None), *splits.get("train", ())}
        splits["train"] = [file for file in files if file in training]
    return splits, ignored


def _words(path: list[str], word: re.Pattern[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """For each part of the path that has a split's word: its place, without that word and any digits, and the split."""
    for depth, part in enumerate(path):
        if found := list(word.finditer(part)):
            rest = re.sub(r"\d", "", f"{part[: found[-1].start()]}*{part[found[-1].end() :]}")
            yield (*path[:depth], rest), usual_name(found[-1][1])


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
