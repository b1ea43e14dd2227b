"""Finding a tokenizer's files, and what those beside its tokenizer.json say."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from data.errors import DataError, first_line

END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")
CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def local_tokenizer(name: str) -> Path | None:
    """The tokenizer's file, or None if `name` is a Hub name. Refuses what is neither."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.is_file():
        return file
    if path.is_dir() or path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise DataError(f"data.tokenizer: {file} does not exist. Give bytes, bpe, a tokenizer.json or a Hub name.")
    return None


def download(name: str) -> Path:
    """Fetch a Hub tokenizer once. Later calls use the cached copy without asking the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

    def fetch(file: str) -> str:
        cached = try_to_load_from_cache(name, file)
        return cached if isinstance(cached, str) else hf_hub_download(name, file)

    try:
        if not isinstance(try_to_load_from_cache(name, "tokenizer.json"), str):
            for optional in (CONFIG, TEMPLATE):
                try:
                    fetch(optional)
                except EntryNotFoundError as error:  # also raised when the network fails
                    if _status(error) != 404:
                        raise
        return Path(fetch("tokenizer.json"))
    except Exception as error:  # HTTP, validation and offline errors share no base class
        if isinstance(error, GatedRepoError) or _status(error) in (401, 403):
            raise DataError(
                f"data.tokenizer={name} is not a file, and on the Hugging Face Hub it is gated, private or misspelt.\n"
                f"If it is gated, accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
            ) from error
        raise DataError(
            f"data.tokenizer={name} is not a file, and the Hugging Face Hub did not give its tokenizer.json:\n"
            f"{first_line(error)}\nCheck the name and the network, or set data.tokenizer to a tokenizer.json or bytes."
        ) from error


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. A mirror's plain 404 comes wrapped in another error."""
    response = getattr(error, "response", None)
    return response.status_code if response is not None else _status(error.__cause__) if error else None


def read_config(file: Path) -> tuple[dict[str, Any], str | None]:
    """The special tokens by their roles, and the chat template, from the files beside a tokenizer.json."""
    if file.name != "tokenizer.json":
        return {}, None
    beside, template = file.with_name(CONFIG), file.with_name(TEMPLATE)
    try:
        config = json.loads(beside.read_bytes()) if beside.is_file() else {}
        special: dict[str, Any] = {role: _content(config[role]) for role in ROLES if config.get(role)}
        if more := config.get("additional_special_tokens") or config.get("extra_special_tokens"):
            special["additional_special_tokens"] = [*map(_content, more.values() if isinstance(more, dict) else more)]
        chat = template.read_text("utf-8-sig") if template.is_file() else config.get("chat_template")
        if isinstance(chat, list):  # several, by name
            chat = {each["name"]: each["template"] for each in chat}.get("default")
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise DataError(f"{beside} is broken JSON, or {TEMPLATE} is not UTF-8: {first_line(error)}") from error
    return special, chat or None


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def find_end_of_text(backend: tokenizers.Tokenizer, file: Path) -> str:
    """The one token with a usual name."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = [name for name in END_OF_TEXT_NAMES if backend.token_to_id(name) is not None]
    found = [name for name in known if name in added] or known
    if len(found) != 1:
        raise DataError(f"Cannot tell which token of {file} ends a text.\n{ask_for_end_of_text(backend)}")
    return found[0]


def ask_for_end_of_text(backend: tokenizers.Tokenizer) -> str:
    special = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    return f"Name it with \"data.end_of_text='TOKEN'\". Its special tokens: {', '.join(special[:12]) or 'none'}."
