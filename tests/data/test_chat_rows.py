"""Rows of conversations as datasets really spell them: nothing vanishes, and nothing wrong is learned."""

import csv
import json
import tracemalloc
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data import DataError
from data.corpus import Corpus
from tests.data.helpers import learned_view, lines, store_of, turns, write

CLEAN = ["user:\nTea?|assistant:\n«Please.|»"]
QUESTION, ANSWER = turns("Tea?", "Please.")


def parts(text):
    return [{"type": "text", "text": text}]


@pytest.fixture
def save(tmp_path):
    numbers = count()

    def save(rows, format="jsonl"):
        path = tmp_path / f"rows{next(numbers)}.{format}"
        if format == "jsonl":
            return write(path, lines(rows))
        if format == "parquet":
            pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path)
            return str(path)
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, list(rows[0]))
            table.writeheader()
            for row in rows:
                nested = {key: json.dumps(cell) for key, cell in row.items() if isinstance(cell, list | dict)}
                table.writerow(row | nested)
        return str(path)

    return save


@pytest.fixture
def view(save, cache):
    def view(rows, format="jsonl", **settings):
        return learned_view(Corpus(save(rows, format), cache_dir=cache, **settings))

    return view


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": [QUESTION], "completion": [ANSWER]}, {}),
        ({"prompt": QUESTION, "completion": ANSWER}, {}),
        ({"prompt": parts("Tea?"), "completion": parts("Please.")}, {}),
        ({"messages": turns(parts("Tea?"), parts("Please."))}, {}),
        ({"messages": [QUESTION, ANSWER], "text": "Tea? Please."}, {"text_field": "messages"}),
        ({"dialog": [QUESTION, ANSWER]}, {"text_field": "dialog", "prefer_conversations": True}),
        ({"instruction": "Tea?", "output": "Please.", "text": "Tea? Please."}, {"prefer_conversations": True}),
        ({"Question": "Tea?", "Answer": "Please."}, {}),
        ({"query": "Tea?", "response": "Please.", "label": True, "train": None}, {}),
        ({"messages": [QUESTION, ANSWER], "chosen": [QUESTION, ANSWER], "rejected": turns("Tea?", "No.")}, {}),
    ],
)
def test_other_spellings_of_a_row_teach_the_same(view, row, settings, format):
    assert view([row], format, **settings) == CLEAN


@pytest.mark.parametrize("answer", ['[{"role": "admin", "content": "x"}]', '[{"type": "CITY", "text": "Ayr"}]', "[1]"])
def test_an_answer_in_json_stays_text(view, answer):
    assert view([{"prompt": "a", "completion": answer}], "csv") == [f"user:\na|assistant:\n«{answer}|»"]


@pytest.mark.parametrize("format", ["csv", "parquet"])
@pytest.mark.parametrize("answer", [[ANSWER], ANSWER, parts("Please.")], ids=["messages", "message", "parts"])
def test_a_pairs_cells_of_json_are_decoded_in_a_table(view, answer, format):
    assert view([{"prompt": json.dumps([QUESTION]), "completion": json.dumps(answer)}], format) == CLEAN


def test_a_cell_in_pythons_quotes_is_refused(view):
    with pytest.raises(DataError, match=r"line 2: .*in valid JSON"):
        view([{"prompt": str([QUESTION]), "completion": str([ANSWER])}], "csv")


@pytest.mark.parametrize("value", [parts("Oslo") + parts("Rome"), [QUESTION, ANSWER], ANSWER, {"weight": 0}])
def test_json_in_a_string_stays_text_outside_a_tables_pair(view, capsys, value):
    text = json.dumps(value)
    expected = [f"user:\n{text}|assistant:\n«{text}|»"]
    assert view([{"prompt": text, "completion": text}]) == view([{"messages": turns(text, text)}]) == expected
    for format in ("jsonl", "csv"):
        assert view([{"instruction": text, "output": text}], format) == expected
    assert ("spells a list of messages in 1 of 1" in capsys.readouterr().err) == (value == [QUESTION, ANSWER])


def test_a_text_column_of_arrows_json_type_does_not_take_the_store_of_the_second_rules(save, cache):
    for column, is_shared in [(pa.array([None, '"Tea"'], pa.json_()), False), (pa.array([None, "Tea"]), True)]:
        path = save(pa.table({"text": column}), "parquet")
        old, new, again = store_of(path, cache, rules=2), store_of(path, cache), store_of(path, cache)
        assert (old.folder == new.folder, new.manifest.bytes, again.folder) == (is_shared, 3, new.folder)


def test_arrows_json_type_is_parsed_at_any_depth(view):
    def as_json(values):
        return pa.array(map(json.dumps, values), pa.json_())

    inner = pa.StructArray.from_arrays(
        [pa.array(["user", "assistant"]), as_json([parts("Tea?"), "Please."])], ["role", "content"]
    )
    for items in (inner, as_json([QUESTION, ANSWER | {"weight": 1}])):
        assert view(pa.table({"messages": pa.ListArray.from_arrays([0, 2], items)}), "parquet") == CLEAN
    assert view(pa.table({"prompt": as_json(["Tea?"]), "completion": as_json([[ANSWER]])}), "parquet") == CLEAN


def test_numbers_are_learned_as_they_are_written(tmp_path, cache, view):
    numbers = ["12", "0", "1.50", "1e3", "9" * 30]
    rows = "".join(f'{{"instruction": "n", "input": {number}, "output": {number}}}\n' for number in numbers)
    corpus = Corpus(write(tmp_path / "a.jsonl", rows), cache_dir=cache)
    assert learned_view(corpus) == [f"user:\nn\n\n{number}|assistant:\n«{number}|»" for number in numbers]
    table = view([{"question": "n", "answer": 12}, {"question": "n", "answer": 0.25}], "parquet")
    assert [text.partition("«")[2] for text in table] == ["12|»", "0.25|»"]


MARKS = [
    *({name: False} for name in ("train", "training", "trainable", "loss", "do_train", "label")),
    *({name: True} for name in ("masked", "skip_loss", "ignore", "rejected")),
    {"weight": 0},
    {"loss_mask": 0},
    {"step_loss_mask": 0},
    {"rejected": "True"},
    {"Train": "False"},
]


@pytest.mark.parametrize("mark", MARKS, ids=str)
def test_a_marked_message_is_read_and_not_learned(view, mark):
    (name,) = mark
    messages = turns("Tea?", "Ugh.", "Tea?", "Please.")
    messages[1] |= mark
    messages[3] |= {name: None}
    assert view([{"messages": messages}]) == ["user:\nTea?|assistant:\nUgh.|" + CLEAN[0]]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", ["label", "kto_tag", "train"])
@pytest.mark.parametrize("form", [{"messages": [QUESTION, ANSWER]}, {"instruction": "Tea?", "output": "Please."}])
def test_a_marked_row_is_skipped_and_counted(save, cache, form, name, format):
    corpus = Corpus(save([form | {name: False}, form | {name: True}], format), cache_dir=cache)
    assert learned_view(corpus) == CLEAN
    assert corpus.stores()[0].manifest.empty_rows == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": 0}, "label=0 may or may not"),
        ({"prompt": "a", "completion": "b", "label": "rejected"}, "label=rejected may or may not"),
        ({"messages": [QUESTION, ANSWER | {"use_for_training": False}]}, "use_for_training=false may or may not"),
        ({"messages": [QUESTION, ANSWER | {"disable_loss": True}]}, "disable_loss=true may or may not"),
        ({"prompt": "a", "completion": float("inf")}, "completion is missing, or is not text"),
        ({"messages": [QUESTION, ANSWER | {"train_detail": [{"begin": 0}]}]}, "train_detail marks parts"),
        ({"messages": turns("a", [{"type": "text", "text": "b", "train": False}])}, "marked with train"),
        ({"messages": turns("a", "b", "c"), "chosen": ANSWER, "rejected": ANSWER}, "preference pairs, with a chosen"),
        ({"messages": turns("a", "No."), "chosen": "Yes.", "rejected": "No."}, "preference pairs"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "(?<=line 1: )These are preference pairs"),
        ({"messages": turns("a", [{"type": "reasoning", "text": "b"}])}, "type 'reasoning'"),
        ({"messages": turns("a", [{"type": "thinking", "thinking": "b"}])}, "type 'thinking'"),
        ({"messages": [QUESTION, {"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "has tool_calls"),
        ({"messages": [QUESTION, ANSWER | {"function_call": {"name": "f"}}]}, "has function_call"),
        ({"messages": str([QUESTION, ANSWER])}, "in valid JSON"),
        ({"messages": [QUESTION, ANSWER], "weights": [0, 1]}, r"weights=\[0, 1\] may or may not"),
        ({"messages": [QUESTION, ANSWER], "train_on_turns": "[1]"}, "train_on_turns=.* may or may not"),
        ({"messages": [QUESTION, ANSWER], "train_only_last": True}, "train_only_last=true may or may not"),
        ({"messages": [QUESTION, ANSWER], "info": {"review": {"skip": True}}}, "info.review.skip=true may"),
        ({"messages": [QUESTION, ANSWER | {"metadata": {"weight": 0}}]}, "metadata.weight=0 may or may not"),
        ({"messages": [QUESTION, ANSWER | {"answer_mask": 1}]}, "answer_mask=1 may or may not"),
        ({"messages": [QUESTION, ANSWER | {"tool_calls": [{"name": "f", "args": {}}]}]}, "has args. Rename it"),
        ({"messages": [QUESTION, {"role": "tool", "content": {"t": 21}}, ANSWER]}, "message 2 is an object"),
        ({"role": "prompter", "text": "a"}, "single messages, each with its role"),
        ([QUESTION, ANSWER], 'under "messages"'),
        ({"ask": "a", "reply": "b"}, "messages; conversations; prompt and completion; .*query and response"),
        ({"messages": turns("a", "b") * 1001}, "over the limit"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(view, row, message):
    with pytest.raises(DataError, match=rf"(?s)line 1: .*{message}"):
        view([row], prefer_conversations=True)


def test_a_greeting_before_the_user_has_spoken_is_not_learned(view):
    messages = [{"role": "system", "content": "Serve."}, {"role": "assistant", "content": "Hello."}, QUESTION, ANSWER]
    expected = ["system:\nServe.|assistant:\nHello.|" + CLEAN[0]]
    assert view([{"messages": messages}]) == view([{"messages": messages[1:], "system": "Serve."}]) == expected


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_fields_that_vanish_are_named_at_every_start_and_bookkeeping_is_not(save, cache, capsys, format):
    bookkeeping = {"id": "a1", "source": "web", "created_at": "May", "likes": 3, "constrained": False, "prompt": "Tea?"}
    rows = [
        {"messages": [QUESTION, ANSWER | {"reasoning_content": "Thirsty."}], "context": "At noon."} | bookkeeping,
        {"messages": [QUESTION, ANSWER | {"message_id": "m"}], "context": "Tea"} | bookkeeping,
        {"messages": [QUESTION, ANSWER], "context": None} | bookkeeping,
    ]
    path = save(rows, format)
    for _ in range(2):
        store = store_of(path, cache)
        warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
        assert len(warnings) == 2
        assert "the field 'context' in 2 of 3" in warnings[0]
        assert "the field 'reasoning_content' in 1 of 3" in warnings[1]
    assert store.index["hash"][1] == store.index["hash"][2]  # so a copy under another id is not trained on


@pytest.mark.parametrize("format", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("extra", "lost"),
    [
        ({"task": "Translate to French"}, "task"),
        ({"task": "Summarise."}, "task"),
        ({"source": "the tide came in at six " * 20}, "source"),
        ({"source": "潮" * 420}, "source"),
        ({"metadata": {"context": "It met on Monday."}}, "metadata"),
        ({"choices": [4, 6, 7]}, "choices"),
        ({"table": [[1, 2], [3, 4]]}, "table"),
        ({"sum": "2 + 3"}, "sum"),
        ({"prompt": [{"type": "text", "text": "Tea?", "image": "cup.png"}]}, "content.image"),
        ({"completion": [{"type": "text", "text": "Please.", "reasoning": "Thirsty."}]}, "content.reasoning"),
        ({"task": "open_qa", "source": "https://example.org/a?b=c", "scores": [1, 2], "turns": 2}, None),
        ({"category": "Creative Writing", "license": "CC BY 4.0", "metadata": {"weight": 1, "label": 0}}, None),
    ],
)
def test_a_field_is_bookkeeping_by_its_value_too(save, cache, extra, lost, format):
    store = store_of(save([{"prompt": "Tea?", "completion": "Please."} | extra], format), cache)
    assert store.manifest.left_out == ({f"the field {lost!r}": 1} if lost else {})


def test_a_fine_tune_without_a_conversation_is_warned_of(save, cache, capsys):
    texts = save([{"text": f"<user>{n}<assistant>{n}"} for n in range(9)])
    chats = save([{"messages": turns(str(n), "b")} for n in range(9)])
    for path, prefer, is_warned in [(texts, True, True), (texts, False, False), ([texts, chats], True, False)]:
        Corpus(path, cache_dir=cache, prefer_conversations=prefer).splits()
        assert ("no conversation, so every token would be learned" in capsys.readouterr().err) == is_warned


def test_the_text_column_wins_unless_conversations_are_preferred(save, cache):
    path = save([{"instruction": "Tea?", "output": "Please.", "text": "both"}])
    stores = [store_of(path, cache, prefer_conversations=prefer) for prefer in (False, True, False)]
    assert [store.conversations for store in stores] == [False, True, False]


def test_a_huge_conversation_is_refused_before_it_costs_memory(save, cache):
    path = save([{"messages": turns("a", "word " * 2_000_000)}])
    tracemalloc.start()
    with pytest.raises(DataError, match="over the limit of 2,000,000 characters"):
        store_of(path, cache)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize(
    ("row", "before"),
    [
        ({"messages": [QUESTION, ANSWER | {"train": False}, QUESTION, ANSWER]}, CLEAN[0] * 2),
        ({"instruction": "Tea?", "input": 0, "output": "Please."}, CLEAN[0]),
        (
            {"messages": [{"role": "system", "content": ""}, ANSWER, QUESTION, ANSWER]},
            "system:\n|assistant:\n«Please.|»" + CLEAN[0],
        ),
    ],
)
def test_a_resumed_run_keeps_its_reading_and_a_new_one_does_not_take_its_store(save, cache, row, before):
    path = save([row])
    resumed = {"tokens": ["digest"], "rules": 2}
    old = learned_view(Corpus(path, cache_dir=cache, resumed=resumed))
    assert old == [before]
    assert learned_view(Corpus(path, cache_dir=cache)) != old
    assert learned_view(Corpus(path, cache_dir=cache, resumed=resumed, prefer_conversations=True)) == old


def test_a_store_from_the_second_rules_serves_only_if_it_is_right_and_needs_no_warning(save, cache):
    for extra, is_shared in [({"id": "a"}, True), ({"context": "At noon."}, False)]:
        path = save([{"messages": [QUESTION, ANSWER]} | extra])
        old = store_of(path, cache, rules=2)
        assert (store_of(path, cache, prefer_conversations=True).folder == old.folder) == is_shared
    path = save([{"messages": [QUESTION, ANSWER]}], "csv")
    assert not store_of(path, cache, rules=2, text_field="messages").conversations
    assert store_of(path, cache, text_field="messages").conversations
