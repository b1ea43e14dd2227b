"""Messages to token ids, through the tokenizer's chat template or a built-in one."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NoReturn

import numpy as np
import tokenizers
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from data.chat.conversations import Conversation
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

Messages = Sequence[Mapping[str, str]]


class Chat:
    """A marker becomes a token only where the template wrote it. In a message its name is text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.chat_template or BUILT_IN_TEMPLATE
        self.built_in = source == BUILT_IN_TEMPLATE
        self.backend = backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        end = backend.id_to_token(tokenizer.end_of_text)
        self.variables = {"eos_token": end, **({} if self.built_in else tokenizer.special_tokens)}
        self.template = _compile(source)

        # Each marker gets an alias that no text holds. Only the aliases are recognised, and then renumbered.
        added = {tokenizer.end_of_text: tokenizers.AddedToken(end, special=True)} | backend.get_added_tokens_decoder()
        markers = {n: token for n, token in added.items() if token.special or _is_written(token.content, source)}
        self.names = {n: token.content for n, token in markers.items()}
        self.ids = {name: n for n, name in self.names.items()}
        self.any_marker = _any_of(list(self.ids))
        self.special_marker = _any_of([token.content for token in markers.values() if token.special])
        backend.add_special_tokens([token.content for token in markers.values() if not token.special])
        backend.encode_special_tokens = True
        salt = uuid.uuid4().hex
        self.aliases = {token.content: f"<{salt}{n}>" for n, token in markers.items()}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self.aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for t in markers.values()
            ]
        )
        numbers: list[Any] = [backend.token_to_id(alias) for alias in self.aliases.values()]
        self.renumbered = np.arange(max(*numbers, tokenizer.vocab_size) + 1, dtype=np.int32)
        self.renumbered[numbers] = [self.ids[name] for name in self.aliases]

        question = [{"role": "user", "content": "?"}]
        self.opens_turns = self._render(question, opening=True) != self._render(question)
        after = self._render([*question, {"role": "assistant", "content": ANSWER}]).partition(ANSWER)[2]
        if not (ending := re.search(f"<{salt}(\\d+)>", after)):
            raise DataError(
                "The chat template ends an answer with no special token, so a model could not learn to stop.\n"
                "Add one to the template, or remove the template from the tokenizer's folder to use the built-in one."
            )
        self.end_of_turn, self.ending = int(ending[1]), ending[0]
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.end_of_text})

    def encode(self, messages: Messages) -> list[int]:
        """A whole conversation."""
        return self._ids(self._render(self._hide(messages)))

    def prompt(self, messages: Messages) -> list[int]:
        """All that a model reads before it answers `messages`."""
        hidden = self._hide(messages)
        return self._ids(self._render(hidden, opening=True) if self.opens_turns else self._up_to_answer(hidden))

    def encode_answers(self, conversations: Sequence[Conversation]) -> list[np.ndarray | DataError]:
        """Each conversation's ids. Those that are not learned, outside the answers, are written as ~id, below 0."""
        rendered: list[Any] = []
        for conversation in conversations:
            try:
                rendered.append(self._answers(conversation))
            except DataError as error:
                rendered.append(DataError(f"{conversation.where}: {error}"))
        texts = [each[0] for each in rendered if isinstance(each, tuple)]
        encodings = iter(self.backend.encode_batch(texts, add_special_tokens=False))
        return [self._marked(next(encodings), each[1]) if isinstance(each, tuple) else each for each in rendered]

    def _marked(self, encoding: tokenizers.Encoding, spans: list[tuple[int, int]]) -> np.ndarray:
        ids, (starts, ends) = self.renumbered[encoding.ids], np.array(encoding.offsets).T
        learned = np.zeros(len(ids), bool)
        for start, end in spans:
            learned |= (ends > start) & (starts < end)
        return np.where(learned, ids, ~ids)

    def _answers(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where each answer is in it: from the end of its prompt through the end of its turn."""
        messages, spans = self._hide(conversation.messages), []
        text = self._render(messages)
        for number in conversation.answers:
            prompt = self._render(messages[:number], opening=True)
            if not (self.opens_turns and text.startswith(prompt)):
                prompt = self._up_to_answer(messages[:number])
            end = text.find(self.ending, len(prompt))
            if not text.startswith(prompt) or end < 0:
                raise DataError(
                    f"the chat template rewrites what comes before message {number + 1}, or leaves it open."
                )
            spans.append((len(prompt), end + len(self.ending)))
        return text, spans

    def _up_to_answer(self, messages: Messages) -> str:
        """For a template that has no opening of its own. A last space belongs to the answer's first token."""
        return (
            self._render([*messages, {"role": "assistant", "content": ANSWER}]).partition(ANSWER)[0].removesuffix(" ")
        )

    def _hide(self, messages: Messages) -> Messages:
        """An answer keeps the markers that are no special tokens, such as `<think>`: the model is to write them."""

        def hide(role: str, text: str) -> str:
            if re.search("[\ud800-\udfff]", text):
                raise DataError("A message is not valid text. Write it in UTF-8.")
            markers = self.special_marker if role == "assistant" else self.any_marker
            return markers.sub(lambda found: f"\ud800{self.ids[found[0]]}\ud801", text)

        return [{key: hide(each["role"], each[key]) for key in ("role", "content")} for each in messages]

    def _render(self, hidden: Messages, opening: bool = False) -> str:
        try:
            text = self.template.render(
                messages=hidden, add_generation_prompt=opening, tools=None, documents=None, **self.variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"The chat template refuses these messages: {first_line(error)}") from error
        text = self.any_marker.sub(lambda found: self.aliases[found[0]], text)
        return HIDDEN.sub(lambda found: self.names[int(found[1])], text)

    def _ids(self, text: str) -> list[int]:
        return self.renumbered[self.backend.encode(text, add_special_tokens=False).ids].tolist()


def _is_written(name: str, template: str) -> bool:
    return not name.isspace() and not name.isalnum() and name in template


def _any_of(names: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))


def _compile(source: str) -> Any:
    """In Jinja's sandbox, with the settings and names that templates on the Hub are written for."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": refuse, "strftime_now": TEMPLATE_DATE.strftime}
    try:  # answers are found without {% generation %}, so it becomes a block that does nothing
        return environment.from_string(GENERATION_TAG.sub(r"\1\2with\3", source))
    except Exception as error:
        raise DataError(f"The tokenizer's chat template is broken: {first_line(error)}") from error
