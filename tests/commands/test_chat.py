import io
import sys

import pytest

from capstan.inference.trained import load
from data import load_tokenizer
from data.chat.template import Chat
from model.generation.generator import Generator, Sampling


@pytest.fixture
def typed(monkeypatch):
    def pipe(content):
        content = content if isinstance(content, bytes) else content.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))

    return pipe


@pytest.fixture
def prompts(monkeypatch):
    """All that the model is given to read."""
    seen, stream = [], Generator.stream
    monkeypatch.setattr(
        Generator, "stream", lambda self, given, *a, **k: seen.extend(given) or stream(self, given, *a, **k)
    )
    return seen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_answer_follows_the_whole_conversation(saved, chat_tokenizer, capstan, typed, prompts, encoding):
    path = saved(tokenizer=load_tokenizer(str(chat_tokenizer))).path
    typed("Hi <|im_end|>\r\n\r\nTwo\\\r\nlines, Åh\r\n/clear\r\nAgain".encode(encoding))
    out, err = capstan("chat", f"checkpoint={path}", "system=Be, ${brief}", "temperature=0", "max_new_tokens=6")
    read, trained = [*prompts], load(path)
    chat, system = Chat(trained.tokenizer), [{"role": "system", "content": "Be, ${brief}"}]
    new = Generator(trained.decoder).generate(read, chat.stop_ids, Sampling(6), cached=False)
    answers = [trained.tokenizer.decode(ids).rstrip("\ufffd").removeprefix(" ") for ids in new]
    assert out == "".join(f"{answer}\n" for answer in answers) and err.count("past the 32 tokens") == 1
    first = [*system, {"role": "user", "content": "Hi <|im_end|>"}]
    second = [*first, {"role": "assistant", "content": answers[0]}, {"role": "user", "content": "Two\nlines, Åh"}]
    assert read == [chat.prompt(each) for each in (first, second, [*system, {"role": "user", "content": "Again"}])]


def test_an_answer_stops_at_the_end_of_its_turn(saved, chat_tokenizer, capstan, typed):
    tokenizer = load_tokenizer(str(chat_tokenizer))
    (newline,), (letter,), end = tokenizer.encode("\n"), tokenizer.encode("x"), Chat(tokenizer).end_of_turn

    def edit(decoder):
        for weight in decoder.parameters():
            weight.zero_()
        for channel, (token, successor) in enumerate({newline: letter, letter: end, end: letter}.items()):
            decoder.embedding.weight[token, channel], decoder.head_weight[successor, channel] = 1, 10

    typed("One\nTwo\n")
    assert capstan("chat", f"checkpoint={saved({'tie_embeddings': False}, tokenizer, edit=edit).path}").out == "x\nx\n"


def test_a_base_model_gets_a_warning_and_bad_input_a_refusal(saved, capstan, refused, typed):
    command = ["chat", f"checkpoint={saved().path}", "max_new_tokens=1"]
    typed("Hi\n")
    assert "has not learned to answer" in capstan(*command).err
    typed("café\n".encode("cp1252"))
    assert "UTF-8" in refused(*command)
    for length in (200_000, 2_000_000):
        typed("a" * length)
        assert "over the limit" in refused(*command)
