"""Templates of the kinds that published models have, and the files beside a tokenizer, against Transformers."""

import json

import pytest
import tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from data import DataError, load_tokenizer
from data.chat.template import Chat
from data.corpus import Corpus
from tests.data.helpers import learned_view, lines, store_of, turns, write

SPECIAL = ["[go]", "[stop]", "[last]", "[call]", "[/call]"]
TWO_ANSWERS = {"messages": turns("Tea?", "Yes.", "Milk?", "No.")}
TOOLS = [{"type": "function", "function": {"name": "boil", "parameters": {"litres": {"maximum": 2, "step": 0.5}}}}]
CALL = {"type": "function", "function": {"name": "boil", "arguments": {"litres": 1}}}
TOOL_USE = [
    {"role": "user", "content": "Tea?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "100", "name": "boil", "tool_call_id": "c1"},
    {"role": "assistant", "content": "At 100."},
]


def template(body="{{ m.content }}", end="[stop]", head="", opening=""):
    turn = "{% for m in messages %}[go]{{ m.role }}:" + body + end + "{% endfor %}"
    return head + turn + "{% if add_generation_prompt %}[go]assistant:" + opening + "{% endif %}"


@pytest.fixture
def folder(tmp_path):
    def folder(source, config=None, words=(), **beside):
        backend = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").backend.to_str())
        backend.add_special_tokens(SPECIAL)
        backend.add_tokens(list(words))
        write(tmp_path / "t/tokenizer.json", backend.to_str())
        beside["tokenizer_config"] = {"chat_template": source} | (config or {"eos_token": "<|endoftext|>"})
        for name, content in beside.items():
            write(tmp_path / f"t/{name}.json", json.dumps(content))
        return str(tmp_path / "t")

    return folder


@pytest.fixture
def prepare(tmp_path, cache):
    """What is learned of a row, its bytes and what is left out. The ids must be those of Transformers."""

    def prepare(row, folder, theirs=PreTrainedTokenizerFast):
        corpus = Corpus(write(tmp_path / "a.jsonl", lines([row])), tokenizer=folder, cache_dir=cache)
        store = corpus.stores()[0]
        fields = {name: json.loads(value) if isinstance(value, str) else value for name, value in row.items()}
        expected = theirs.from_pretrained(folder).apply_chat_template(fields.pop("messages"), **fields)["input_ids"]
        assert [max(token, ~token) for token in store.tokens[:-1].tolist()] == expected
        (view,) = learned_view(corpus)
        learned = [part.partition("»")[0] for part in view.split("«")[1:]]
        return learned, store.manifest.bytes, list(store.manifest.left_out)

    return prepare


LAST = "m.role == 'assistant' and loop.last"


@pytest.mark.parametrize(
    ("source", "learned"),
    [
        (template(end="{{ '[last]' if " + LAST + " else '[stop]' }}"), ["Yes.[stop]", "No.[last]"]),
        (template("<a>{{ m.content }}</a>"), ["<a>Yes.</a>[stop]", "<a>No.</a>[stop]"]),
        (template("{{ '<a></a>' if " + LAST + " }}{{ m.content }}", opening="<a>"), ["Yes.[stop]", "</a>No.[stop]"]),
        (template("{{ '<a></a>' if " + LAST + " }}{{ m.content }}"), ["Yes.[stop]", "<a></a>No.[stop]"]),
        (template(end="</a>").replace("[go]", ""), ["Yes.</a>", "No.</a>"]),
    ],
    ids=["another last token", "added words", "the prompt opens a block", "the last answer has a block", "no special"],
)
def test_an_answer_ends_with_its_own_turn(prepare, folder, source, learned):
    assert prepare(TWO_ANSWERS, folder(source, words=["<a>", "</a>"])) == (learned, 7, [])


def test_a_template_that_ends_only_the_last_answer_is_refused(prepare, folder):
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}[stop]"
    with pytest.raises(DataError, match="does not end message 2 with a special token"):
        prepare(TWO_ANSWERS, folder(source))


@pytest.mark.parametrize("name", ["reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_and_is_learned(prepare, folder, name):
    body = "{% if m.reasoning_content %}{{ m.reasoning_content }}[stop][go]final:{% endif %}{{ m.content }}"
    messages = turns("Tea?", "Yes.")
    messages[1][name] = "Thirsty."
    learned, _, left_out = prepare({"messages": messages}, folder(template(body)))
    assert (learned, left_out) == (["Thirsty.[stop][go]final:Yes.[stop]"], [])


def test_reasoning_that_a_template_drops_from_earlier_turns_is_named(prepare, folder):
    messages = turns("Tea?", "Yes.", "Milk?", "No.")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "Thirsty.", "Sour."
    source = template("{% if " + LAST + " %}<a>{{ m.reasoning_content }}</a>{% endif %}{{ m.content }}")
    expected = ["Yes.[stop]", "<a>Sour.</a>No.[stop]"], len("Yes.Sour.No."), ["the field 'reasoning_content'"]
    assert prepare({"messages": messages}, folder(source)) == expected


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["list", "JSON"])
def test_tools_are_read_and_calls_are_learned_whole(prepare, folder, tools):
    call = "{% for c in m.tool_calls %}[call]{{ c.function.name }}[go]{{ c.function.arguments | tojson }}[/call]"
    body = "{% if m.tool_calls %}" + call + "{% endfor %}{% else %}{{ m.content }}{% endif %}"
    source = template(body, head="{{ tools | tojson }}{{ 'Quick!' if hurry }}")
    learned, _, left_out = prepare({"messages": TOOL_USE, "tools": tools, "hurry": True}, folder(source))
    assert (learned, left_out) == (['[call]boil[go]{"litres": 1}[/call][stop]', "At 100.[stop]"], [])


@pytest.mark.parametrize("encode", ["", " | tojson"])
def test_arguments_that_are_encoded_twice_are_counted(prepare, folder, capsys, encode):
    call = {"function": {"name": "boil", "arguments": '{"litres": 1, "weight": 0}'}}
    source = template("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments" + encode + " }}{% endfor %}")
    prepare({"messages": [TOOL_USE[0], {"role": "assistant", "content": "", "tool_calls": [call]}]}, folder(source))
    assert ("arguments are a string in 1 of 1 conversations" in capsys.readouterr().err) == bool(encode)


def test_a_field_that_the_template_needs_is_named(prepare, folder):
    source = template("{{ m.content }}{% for c in m.tool_calls %}{{ c.serial | tojson }}{% endfor %}")
    with pytest.raises(DataError, match="no attribute 'serial'"):
        prepare({"messages": TOOL_USE}, folder(source))


def test_rows_that_are_rendered_already_are_counted(tmp_path, cache, folder, capsys):
    rows = [{"prompt": "[go]user:Tea?[stop][go]assistant:", "completion": "Yes.[stop]"}, TWO_ANSWERS]
    Corpus(write(tmp_path / "a.jsonl", lines(rows)), tokenizer=folder(template()), cache_dir=cache).stores()
    assert "a special token's name in 1 of 2 conversations" in capsys.readouterr().err


def test_tools_choose_the_template_that_is_named_for_them(prepare, folder):
    named = [{"name": "default", "template": template()}]
    named.append({"name": "tool_use", "template": template(head="{{ tools | tojson }}")})
    for row in (TWO_ANSWERS, TWO_ANSWERS | {"tools": TOOLS}):
        assert prepare(row, folder(named)) == (["Yes.[stop]", "No.[stop]"], 7, [])


def test_a_markers_name_in_any_field_stays_text(tmp_path, cache, folder):
    row = TWO_ANSWERS | {"tools": [{"[stop]": "[go]"}]}
    tokenizer = load_tokenizer(folder(template(head="{{ tools | tojson }}")))
    tokens = store_of(write(tmp_path / "a.jsonl", lines([row])), cache, tokenizer=tokenizer).tokens[:-1]
    assert sum(max(token, ~token) > 256 for token in tokens.tolist()) == 8


def test_text_that_the_template_cuts_is_named_and_its_bytes_do_not_count(prepare, folder):
    cuts = folder(template(" {{ m.content.split('</think>')[-1] | trim }}\n"))
    learned = [" Yes.\n[stop]"]
    assert prepare({"messages": turns("Tea?", " Yes. ")}, cuts) == (learned, 4, [])
    thinks = {"messages": turns("Tea?", "<think>Thirsty.</think>Yes.")}
    assert prepare(thinks, cuts) == (learned, 4, ["text of the role assistant"])


@pytest.mark.parametrize("role", ["system", "tool"])
def test_a_role_that_the_template_skips_is_named(prepare, folder, role):
    source = template().replace("in messages", f"in messages if m.role != '{role}'")
    row = {"messages": [{"role": role, "content": "Tea"}, *turns("Tea?", "Yes.")]}
    assert prepare(row, folder(source))[2] == [f"text of the role {role}"]


LISTED = {"262": {"content": "[first]", "special": True}, "263": {"content": "Milk", "special": False}}


@pytest.mark.parametrize(
    "files",
    [
        {"config": {"eos_token": "[last]"}, "special_tokens_map": {"bos_token": "[call]", "eos_token": "[stop]"}},
        {"config": {"bos_token": "[first]", "eos_token": "[stop]", "added_tokens_decoder": LISTED}},
        {"config": {"bos_token": "[first]", "eos_token": "[stop]"}, "added_tokens": {"Milk": 263, "[first]": 262}},
        {"config": {"bos_token": "[first]", "eos_token": "[stop]"}},
    ],
    ids=["special_tokens_map", "added_tokens_decoder", "added_tokens", "only a role"],
)
def test_tokens_that_only_a_side_file_names(prepare, folder, files):
    made = folder(template(end="{{ eos_token }}", head="{{ bos_token }}"), **files)
    assert prepare(TWO_ANSWERS, made)[0] == ["Yes.[stop]", "No.[stop]"]
    tokenizer = load_tokenizer(made)
    assert tokenizer.decode([tokenizer.end_of_text]) == "[stop]"
    assert Chat(tokenizer).encode(turns("a", "b"))[0] > 256
    assert Corpus(tokenizer=made, rules=2).tokenizer.vocab_size == 262


def test_a_side_file_from_another_tokenizer_is_refused(folder):
    with pytest.raises(DataError, match=r"added_tokens\.json gives 'Milk' the id 5000"):
        load_tokenizer(folder(template(), added_tokens={"Milk": 5000}))


@pytest.mark.parametrize("legacy", [False, True])
def test_an_early_llama_file_marks_spaces_as_in_transformers(tmp_path, prepare, legacy):
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "e", "s", "es", "▁▁"]
    vocabulary = {name: number for number, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("e", "s"), ("▁", "▁")], byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    backend.add_special_tokens([tokenizers.AddedToken(name, normalized=False) for name in names[:3]])
    write(tmp_path / "t/tokenizer.json", backend.to_str())
    source = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token + '\n' }}{% endfor %}"
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "eos_token": "</s>", "chat_template": source}
    folder = str(tmp_path / "t")
    write(tmp_path / "t/tokenizer_config.json", json.dumps(config))
    prepare(TWO_ANSWERS, folder, LlamaTokenizer)
    theirs = LlamaTokenizer.from_pretrained(folder)
    for text in ("Yes", " Yes", "\nYes  es"):
        assert load_tokenizer(folder).encode(text) == theirs.encode(text, add_special_tokens=False)
