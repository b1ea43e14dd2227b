"""Fields that are about a row or a message, and not part of it: marks that say what to learn, and bookkeeping."""

import re
from typing import Any

from data.chat.values import NUMBER, as_text, is_blank, parse_flag, parse_value, texts_in
from data.errors import DataError

# False in one of the first kind, or true in one of the second, says not to learn.
LEARN_MARK = re.compile(
    r"((is|do|use|has|should|compute|calculate|include_in|step|turn|message|sample)_)?"
    r"(train|training|trainable|learn|loss|weight|label|kto_tag|desirable)"
    r"(_(on|on_turn|mask|weight|scale|detail))?"
)
SKIP_MARK = re.compile(
    r"(is_)?(mask|masked|skip|ignored?|excluded?|no|do_not|dont)(_(out|(from_)?(train|training|loss)))?(?<!no)"
)
# Any other flag, number or list of them with such a word in its name may be a mark.
LEARNING_WORD = re.compile(r"(?<![a-z])(un|non?)?(train|learn|loss(?!less)|supervis|weights?$|(?<!attention_)masks?$)")
NEGATION = re.compile(r"^(no|un|non)|not|skip|ignor|exclud|mask|disabl|without|only|last")
TRUTH = {"true": True, "yes": True} | dict.fromkeys(("false", "no", "bad", "rejected", "undesirable"), False)
BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|uuid|uid|idx|index|hash|source|dataset|subset|split|category|topic|domain|task|type|tag|label|lang"
    r"|language|licen[cs]e|model|author|url|date|time|timestamp|at|created|version|score|rating|meta|metadata)s?"
)
# It ends as a sentence does, begins as one, has five words, or is longer than any id or address.
PROSE = re.compile(r"[.?!:。？！]$|^[A-Z][a-z]+ [a-z]+ \S|^(\S+\s+){4}|^.{200}")  # noqa: RUF001  # Chinese stops


def is_bookkeeping(name: str, value: Any) -> bool:
    """A lone flag or number, or a field with a name such as `id` or `source` that holds no prose."""
    value = parse_value(value)
    if isinstance(value, int | float):
        return True
    has_prose = any(PROSE.search(text.strip()) for text in texts_in(value))
    return bool(BOOKKEEPING.fullmatch(name.lower())) and not has_prose


def take_marks(fields: dict[str, Any]) -> str | None:
    """Remove the marks from `fields`. Return the name of one that says not to learn, if there is any."""
    against = None
    for name, value in list(fields.items()):
        key = name.lower()
        is_skip_mark = bool(SKIP_MARK.fullmatch(key)) or (key == "rejected" and parse_flag(value) is True)
        if not (is_skip_mark or LEARN_MARK.fullmatch(key)):
            continue
        truth = _truth(key, value)
        if truth is not None:
            del fields[name]
        if truth == is_skip_mark:
            against = name
    return against


def refuse_other_marks(fields: dict[str, Any], within: str = "") -> None:
    """Refuse what looks like a mark and is none that `take_marks` knows, also inside an object such as `metadata`."""
    for name, cell in fields.items():
        value = parse_value(cell)
        if isinstance(value, dict):
            refuse_other_marks(value, f"{within}{name}.")
        elif _may_be_mark(str(name).lower(), value):
            raise _doubt(f"{within}{name}", str(value).lower())


def _may_be_mark(name: str, value: Any) -> bool:
    if not (LEARNING_WORD.search(name) or SKIP_MARK.fullmatch(name)):
        return False
    if isinstance(value, list):
        return bool(value) and not any(texts_in(value))
    if type(value) is int and ("mask" in name or "turn" in name):
        return True
    return value == bool(NEGATION.search(name))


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
    is_number = bool(NUMBER.fullmatch(word))
    truth = float(word) > 0 if is_number else TRUTH.get(word)
    # A label may be a class, and a mask of 1 means "learn" to some trainers and "leave out" to others.
    if (name == "label" and truth is False and word != "false") or (name == "mask" and is_number):
        raise _doubt(name, word)
    return truth


def _doubt(name: str, value: str) -> DataError:
    return DataError(
        f"{name:.60}={value:.20} may or may not say that this is not to be learned. "
        "Give the row or each message train: true or train: false in its place, or rename it"
    )
