"""Messages to token ids, through the tokenizer's chat template or a built-in one."""

import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import tokenizers
from jinja2 import Template, Undefined, meta
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from data.chat.answers import PROBE, Rendered, find_answers
from data.chat.conversations import Conversation
from data.chat.messages import Message
from data.errors import DataError, first_line
from data.tokenizer.encoding import Tokenizer

# It adds no token to the vocabulary: end-of-text opens the conversation, as it does a document, and ends each turn.
BUILT_IN_TEMPLATE = (
    "{{ eos_token }}{% for message in messages %}"
    "{{ message['role'] + ':\\n' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
TEMPLATE_DATE = date(2025, 1, 1)  # today's would give other tokens tomorrow
GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
# Text never holds a lone surrogate, so these cannot be forged.
HIDDEN = re.compile("\ud800(\\d+)\ud801")
ANSWER = "\ud802"
SURROGATE = re.compile("[\ud800-\udfff]")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

Messages = Sequence[Mapping[str, Any]]


class Chat:
    """A marker becomes a token only where the template wrote it. In a message its name is text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.source = tokenizer.chat_template or BUILT_IN_TEMPLATE
        self.built_in = self.source == BUILT_IN_TEMPLATE
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self.variables = {"eos_token": self.backend.id_to_token(tokenizer.end_of_text)}
        if not self.built_in:
            self.variables |= tokenizer.special_tokens
        self.template, self.reads = _compile(self.source)
        self._alias_markers(tokenizer)
        self._find_ends_of_turns()
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.end_of_text})

    def _alias_markers(self, tokenizer: Tokenizer) -> None:
        """Each marker gets an alias that no text holds. Only the aliases are recognised, and then renumbered."""
        backend = self.backend
        end_of_text = tokenizers.AddedToken(backend.id_to_token(tokenizer.end_of_text), special=True)
        added = {tokenizer.end_of_text: end_of_text} | backend.get_added_tokens_decoder()
        markers = {n: token for n, token in added.items() if token.special or _is_written(token.content, self.source)}
        self.names = {number: token.content for number, token in markers.items()}
        self.ids = {name: number for number, name in self.names.items()}
        self.special_names = [token.content for token in markers.values() if token.special]
        self.any_marker = _any_of(list(self.ids))
        self.special_marker = _any_of(self.special_names)
        backend.add_special_tokens([token.content for token in markers.values() if not token.special])
        backend.encode_special_tokens = True

        salt = uuid.uuid4().hex
        self.aliases = {name: f"<{salt}{number}>" for name, number in self.ids.items()}
        self.any_alias = re.compile(f"<{salt}(\\d+)>")
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self.aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for token in markers.values()
            ]
        )
        numbers: list[Any] = [backend.token_to_id(alias) for alias in self.aliases.values()]
        self.renumbered = np.arange(max(*numbers, tokenizer.vocab_size) + 1, dtype=np.int32)
        self.renumbered[numbers] = [self.ids[name] for name in self.aliases]

    def _find_ends_of_turns(self) -> None:
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": ANSWER}
        self.opens_turns = self.render([question], opening=True) != self.render([question])
        after = self.render([question, answer]).partition(ANSWER)[2]
        markers = [self.names[int(number)] for number in self.any_alias.findall(after)]
        if not markers:
            raise DataError(
                "The chat template ends an answer with no special token, so a model could not learn to stop.\n"
                "Add one to the template, or remove the template from the tokenizer's folder to use the built-in one."
            )
        ending = next((name for name in markers if name in self.special_names), markers[0])
        self.end_of_turn = self.ids[ending]
        self.first_marker = self.aliases[markers[0]]
        self.turn_end = _any_of([self.aliases[name] for name in {*self.special_names, ending}])
        # A call may be closed by special tokens of its own, just before the one that ends the turn.
        special, usual = self.turn_end.pattern, self.aliases[ending]
        self.call_end = re.compile(f"(?:(?:{special})\\s*)*?{usual}|{special}")

    @cached_property
    def ends_every_turn(self) -> bool:
        """Whether a special token stands between an earlier answer and the user's next words."""
        contents = {"user": "?", "assistant": ANSWER}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        text = self.render([*messages, {"role": "user", "content": PROBE}, messages[1]])
        return bool(self.turn_end.search(text.partition(ANSWER)[2].partition(PROBE)[0]))

    def encode(self, messages: Messages) -> list[int]:
        """A whole conversation."""
        return self._ids(self.render(self.hide_messages(messages)))

    def prompt(self, messages: Messages) -> list[int]:
        """All that a model reads before it answers `messages`."""
        hidden = self.hide_messages(messages)
        return self._ids(self.render(hidden, opening=True) if self.opens_turns else self.up_to_answer(hidden))

    def encode_answers(self, conversations: Sequence[Conversation]) -> list[np.ndarray | DataError]:
        """Each conversation's ids. Those that are not learned, outside the answers, are written as ~id, below 0."""
        results = [self.with_answers(conversation) for conversation in conversations]
        ids = iter(self.encode_rendered([result for result in results if isinstance(result, Rendered)]))
        return [next(ids) if isinstance(result, Rendered) else result for result in results]

    def with_answers(
        self, conversation: Conversation, find: Callable[["Chat", Conversation], Rendered] = find_answers
    ) -> Rendered | DataError:
        try:
            return find(self, conversation)
        except DataError as error:
            return DataError(f"{conversation.where}: {error}")

    def encode_rendered(self, conversations: Sequence[Rendered]) -> list[np.ndarray]:
        encodings = self.backend.encode_batch([each.text for each in conversations], add_special_tokens=False)
        return [self._marked(encoding, each.spans) for encoding, each in zip(encodings, conversations, strict=True)]

    def _marked(self, encoding: tokenizers.Encoding, spans: list[tuple[int, int]]) -> np.ndarray:
        ids = self.renumbered[encoding.ids]
        starts, ends = np.array(encoding.offsets).T
        learned = np.zeros(len(ids), bool)
        for start, end in spans:
            learned |= (ends > start) & (starts < end)
        return np.where(learned, ids, ~ids)

    def up_to_answer(self, hidden: Messages) -> str:
        """For a template that has no opening of its own. A last space belongs to the answer's first token."""
        text = self.render([*hidden, {"role": "assistant", "content": ANSWER}])
        return text.partition(ANSWER)[0].removesuffix(" ")

    def hide_messages(self, messages: Messages) -> list[Message]:
        return [self.hide(dict(message), in_answer=message["role"] == "assistant") for message in messages]

    def hide(self, value: Any, in_answer: bool = False) -> Any:
        """Disguise the markers' names in every text of `value`, so that `render` leaves them text.

        An answer keeps the markers that are no special tokens, such as `<think>`: the model is to write them.
        """
        if isinstance(value, dict):
            return {self.hide(key, in_answer): self.hide(item, in_answer) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, in_answer) for item in value]
        if not isinstance(value, str):
            return value
        if SURROGATE.search(value):
            raise DataError("A message is not valid text. Write it in UTF-8.")
        markers = self.special_marker if in_answer else self.any_marker
        return markers.sub(lambda found: f"\ud800{self.ids[found[0]]}\ud801", value)

    def render(self, hidden: Messages, fields: Mapping[str, Any] | None = None, opening: bool = False) -> str:
        """The template's text for these messages and fields of a row, with an alias for each marker that it wrote."""
        variables = {"tools": None, "documents": None, **(fields or {}), **self.variables}
        variables |= {"messages": [*map(_with_reasoning_aliases, hidden)], "add_generation_prompt": opening}
        try:
            text = self.template.render(variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"The chat template refuses these messages: {first_line(error)}") from error
        return self.with_aliases(text)

    def with_aliases(self, text: str) -> str:
        text = self.any_marker.sub(lambda found: self.aliases[found[0]], text)
        return HIDDEN.sub(lambda found: self.names[int(found[1])], text)

    def count_bytes(self, rendered: str) -> int:
        return len(self.any_alias.sub(lambda found: self.names[int(found[1])], rendered).encode())

    def _ids(self, text: str) -> list[int]:
        return self.renumbered[self.backend.encode(text, add_special_tokens=False).ids].tolist()


def _with_reasoning_aliases(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates read reasoning under one of two names, so Transformers gives them both."""
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _is_written(name: str, template: str) -> bool:
    return not name.isspace() and not name.isalnum() and name in template


def _any_of(names: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))


def _compile(source: str) -> tuple[Template, set[str]]:
    """The template and the variables that it reads. It runs in Jinja's sandbox, with the settings of Transformers."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, *, ensure_ascii: bool = False, **options: Any) -> str:
        if isinstance(value, Undefined):
            value._fail_with_undefined_error()  # names the field, and is public in spite of its name
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": TEMPLATE_DATE.strftime}
    try:  # answers are found without {% generation %}, so it becomes a block that does nothing
        tree = environment.parse(GENERATION_TAG.sub(r"\1\2with\3", source))
        return environment.from_string(tree), meta.find_undeclared_variables(tree)
    except Exception as error:
        raise DataError(f"The tokenizer's chat template is broken: {first_line(error)}") from error
