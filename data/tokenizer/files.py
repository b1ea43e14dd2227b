"""Finding a tokenizer's files, and what those beside its tokenizer.json say."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from data.errors import DataError, first_line, http_status, say

END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")
CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
TOKEN_MAP, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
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
    """Fetch a Hub tokenizer and the files beside it once. Later calls do not ask the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError

    cached = try_to_load_from_cache(name, "tokenizer.json")
    try:
        file = Path(cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json"))
        for side_file in (CONFIG, TEMPLATE, TOKEN_MAP, ADDED_TOKENS):
            _fetch_beside(name, file.with_name(side_file))
        return file
    except Exception as error:  # HTTP, validation and offline errors share no base class
        if isinstance(cached, str) and Path(cached).with_name(CONFIG).is_file():
            say(f"Warning: the Hub did not say whether {name} has {side_file}. Only its cached files are read.")
            return Path(cached)
        if isinstance(cached, str):
            raise DataError(
                f"The cache has the tokenizer.json of {name}, but not its {CONFIG}, and the Hub did not give it:\n"
                f"{first_line(error)}\nCheck the network, or do without it: data.tokenizer={cached}"
            ) from error
        if isinstance(error, GatedRepoError) or http_status(error) in (401, 403):
            raise DataError(
                f"data.tokenizer={name} is not a file, and on the Hugging Face Hub it is gated, private or misspelt.\n"
                f"If it is gated, accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
            ) from error
        raise DataError(
            f"data.tokenizer={name} is not a file, and the Hugging Face Hub did not give its tokenizer.json:\n"
            f"{first_line(error)}\nCheck the name and the network, or set data.tokenizer to a tokenizer.json or bytes."
        ) from error


def _fetch_beside(name: str, file: Path) -> None:
    """Fetch a file from the commit that its folder in the cache is named for, unless that commit has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    commit = file.parent.name
    if try_to_load_from_cache(name, file.name, revision=commit) is not None:
        return
    try:
        hf_hub_download(name, file.name, revision=commit)
    except Exception as error:
        if http_status(error) != 404:
            raise
        with suppress(OSError):  # the client notes a missing file in this way, but not after a mirror's plain 404
            note = file.parents[2] / ".no_exist" / commit / file.name
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def read_config(file: Path, side_files: bool = True) -> tuple[dict[str, Any], str | None]:
    """The special tokens by their roles, and the chat template, from the files beside a tokenizer.json.

    Without `side_files` only the config and the template are read, as under data.rules 1 and 2.
    """
    config = _read_beside(file, CONFIG)
    if side_files:
        token_map = _read_beside(file, TOKEN_MAP)
        given = {key: value for key, value in config.items() if value}
        # As in Transformers, the map counts for more, unless the config is of the newer kind that lists its tokens.
        config = token_map | given if "added_tokens_decoder" in config else given | token_map
    template = file.with_name(TEMPLATE)
    try:
        special: dict[str, Any] = {role: _content(config[role]) for role in ROLES if config.get(role)}
        more = config.get("additional_special_tokens") or config.get("extra_special_tokens")
        if more:
            special["additional_special_tokens"] = [*map(_content, more.values() if isinstance(more, dict) else more)]
        has_template = file.name == "tokenizer.json" and template.is_file()
        chat = template.read_text("utf-8-sig") if has_template else config.get("chat_template")
        if isinstance(chat, list):
            by_name = {each["name"]: each["template"] for each in chat}
            chat = by_name.get("default")
            if side_files and chat and "tool_use" in by_name:
                chat = "{% if tools is none %}\n" + chat + "{% else %}\n" + by_name["tool_use"] + "{% endif %}"
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise DataError(
            f"{file.with_name(CONFIG)} is broken JSON, or {TEMPLATE} is not UTF-8: {first_line(error)}"
        ) from error
    return special, chat or None


def _read_beside(file: Path, name: str) -> dict[str, Any]:
    beside = file.with_name(name)
    if file.name != "tokenizer.json" or not beside.is_file():
        return {}
    try:
        return dict(json.loads(beside.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DataError(f"{beside} is broken JSON: {first_line(error)}") from error


def apply_side_files(backend: tokenizers.Tokenizer, file: Path, special: dict[str, Any], template: str | None) -> None:
    """Give the tokenizer what Transformers would take from the files beside it.

    Importing Transformers takes seconds, and its AutoTokenizer rebuilds some tokenizers with other splitting.
    """
    config = _read_beside(file, CONFIG)
    roles = {role: name for role, name in special.items() if role in ROLES}
    special_names = [*roles.values(), *special.get("additional_special_tokens", ())]
    source = CONFIG if "added_tokens_decoder" in config else ADDED_TOKENS
    known = backend.get_added_tokens_decoder()
    try:
        listed = _listed_tokens(config, file, special_names)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise DataError(f"{file.with_name(source)} lists a token in a broken way: {first_line(error)}") from error
    for number, token in sorted(listed.items()):
        is_new = number not in known or known[number].content != token.content
        if is_new or (source == CONFIG and _flags(known[number]) != _flags(token)):
            backend.add_tokens([token])
        if backend.token_to_id(token.content) != number:
            raise DataError(
                f"{file.with_name(source)} gives {token.content!r} the id {number}, which does not fit {file.name}.\n"
                "Take all of a tokenizer's files from one model."
            )

    # A token that the template writes would otherwise be spelled in letters.
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    written = [name for role, name in roles.items() if role in (template or "")]
    written += [name for name in special_names if name in (template or "")]
    backend.add_special_tokens([name for name in special_names if name in written and name not in added])

    kind = config.get("tokenizer_class") or ("LlamaTokenizer" if config.get("legacy") is False else "")
    if str(kind).startswith("LlamaTokenizer") and _prepends_space(backend):
        _mark_spaces_as_llama_does(backend, config)


def _listed_tokens(config: dict[str, Any], file: Path, special: list[str]) -> dict[int, tokenizers.AddedToken]:
    if "added_tokens_decoder" in config:
        flags = ("special", "lstrip", "rstrip", "normalized", "single_word")
        return {
            int(number): tokenizers.AddedToken(token["content"], **{key: token[key] for key in flags if key in token})
            for number, token in config["added_tokens_decoder"].items()
        }
    return {
        int(number): tokenizers.AddedToken(name, special=name in special, normalized=name not in special)
        for name, number in _read_beside(file, ADDED_TOKENS).items()
    }


def _flags(token: tokenizers.AddedToken) -> tuple[bool, bool, bool]:
    return token.special, token.lstrip, token.rstrip


def _prepends_space(backend: tokenizers.Tokenizer) -> bool:
    return backend.normalizer is not None and backend.normalizer.normalize_str("a b") == "▁a▁b"


def _mark_spaces_as_llama_does(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """The normalizer of an early Llama file puts ▁ after every special token, and before a text that has one."""
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)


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
