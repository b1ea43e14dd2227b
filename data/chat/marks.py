"""Fields that are about a row or a message, and not part of it: marks that say what to learn, and bookkeeping."""

import re
from typing import Any

from data.chat.values import as_text, is_blank, parse_flag
from data.errors import DataError

# False in one of the first kind, or true in one of the second, says not to learn.
LEARN_MARK = re.compile(
    r"((is|do|use|has|should|compute|calculate|include_in)_)?"
    r"(train|training|trainable|learn|loss|weight|label|kto_tag|desirable)"
    r"(_(on|on_turn|mask|weight|scale|detail))?"
)
SKIP_MARK = re.compile(
    r"(is_)?(mask|masked|skip|ignored?|excluded?|no|do_not|dont)(_(out|(from_)?(train|training|loss)))?(?<!no)"
)
# Any other flag with such a word in its name may be a mark.
LEARNING_WORD = re.compile(r"(?<![a-z])(un|non?)?(train|learn|loss(?!less)|supervis)")
NEGATION = re.compile(r"^(no|un|non)|not|skip|ignor|exclud|mask|disabl|without")
TRUTH = {"true": True, "yes": True} | dict.fromkeys(("false", "no", "bad", "rejected", "undesirable"), False)
BOOKKEEPING = re.compile(
    r"(.*[_ ])?(ids?|uuid|uid|idx|index|hash|sources?|dataset|subset|split|category|topic|domain|task|type|tags?|label"
    r"|lang|language|licen[cs]e|model|author|url|date|time|timestamp|at|version|score|rating|meta|metadata)"
)


def is_bookkeeping(name: str) -> bool:
    return bool(BOOKKEEPING.fullmatch(name.lower()))


def take_marks(fields: dict[str, Any]) -> str | None:
    """Remove the marks from `fields`. Return the name of one that says not to learn, if there is any."""
    against = None
    for name, value in list(fields.items()):
        key = name.lower()
        is_skip_mark = bool(SKIP_MARK.fullmatch(key)) or (key == "rejected" and value is True)
        if not (is_skip_mark or LEARN_MARK.fullmatch(key)):
            if LEARNING_WORD.search(key) and parse_flag(value) is bool(NEGATION.search(key)):
                raise _doubt(name, str(value).lower())
            continue
        truth = _truth(key, value)
        if truth is not None:
            del fields[name]
        if truth == is_skip_mark:
            against = name
    return against


def _truth(name: str, value: Any) -> bool | None:
    """What a mark says. None if it is blank, or holds other text."""
    if isinstance(value, bool):
        return value
    if is_blank(value):
        return None
    text = as_text(value)
    if text is None:
        if name == "label":
            return None
        raise DataError(f"{name} marks parts of a text. Only whole messages can be marked, with true or false")
    word = text.strip().lower()
    is_number = bool(re.fullmatch(r"-?\d+(\.\d*)?", word))
    truth = float(word) > 0 if is_number else TRUTH.get(word)
    # A label may be a class, and a mask of 1 means "learn" to some trainers and "leave out" to others.
    if (name == "label" and truth is False and word != "false") or (name == "mask" and is_number):
        raise _doubt(name, word)
    return truth


def _doubt(name: str, value: str) -> DataError:
    return DataError(
        f"{name:.60}={value:.20} may or may not say that this is not to be learned. "
        "Write train: true or train: false in its place, or rename it"
    )
