"""The model card. It is made of numbers and fixed words, so no path or other text of the run can reach it."""

from typing import Any

from capstan.inference.trained import Trained

FINEWEB_EDU = "HuggingFaceFW/fineweb-edu"
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- capstan
---

# A {kind} of {parameters:,} parameters

{origin}

## Use

```python
from transformers import pipeline

generator = pipeline("text-generation", "OWNER/NAME"{trust})  # or this folder
print(generator({prompt}, max_new_tokens=40)[0]["generated_text"])
```

{notes}

## Training

{training}

## Architecture

{architecture}
"""
OWN_CODE = """\
It needs Transformers 5. The code that `trust_remote_code` allows is in this folder: the model begins in
`decoder.py`, and `modeling_capstan.py` wraps it."""
OPENING = "The tokenizer puts the end-of-text token before each text, as training did."
RIGHT_FOR_A_LOSS = 'It pads on the left, for `generate`. For a loss with `labels`, pass `padding_side="right"`.'
PLAIN_NAMES = """\
A special token's name inside a text is ordinary text: to end a document, append `tokenizer.eos_token_id` to its ids."""
PADDING = """\
The logits include the rows that pad the vocabulary, and `suppress_tokens` in `generation_config.json` keeps `generate`
from choosing them."""


def model_card(trained: Trained, stock: bool = False) -> str:
    config, run, metrics = trained.trained_as, trained.record["config"], trained.record.get("metrics", {})
    sampled = " from a sampled softmax" * ("train/sampled_softmax" in metrics)
    training = {
        "optimizer steps": trained.step,
        "optimizer steps planned": trained.record.get("steps"),
        "training tokens": metrics.get("tokens"),
        "tokens a sequence": trained.seq_len,
        "sequences a step": run["data"].get("global_batch_size"),
        "peak learning rate": run.get("optim", {}).get("lr"),
        f"last training loss{sampled}, nats per token": metrics.get("train/loss"),
        "last validation loss, nats per token": metrics.get("val/loss"),
        "last validation bits per byte": metrics.get("val/bits_per_byte"),
    }
    architecture = {f"`{key}`": value for key, value in config.architecture().items()}
    architecture["`attention.score_mod`"] = config.attention.score_mod and "learned ALiBi slopes"
    if not isinstance(config.mlp.activation, str):
        architecture["`mlp.activation`"] = "the author's own"
    notes = {
        OWN_CODE: not stock,
        OPENING: trained.opening == [trained.tokenizer.end_of_text],
        RIGHT_FOR_A_LOSS: stock,
        PLAIN_NAMES: trained.tokenizer.chat_template is None,
        PADDING: config.padded_vocab_size > config.vocab_size,
    }
    return CARD.format(
        kind="Llama" if stock else "Capstan decoder",
        parameters=sum(weight.numel() for weight in trained.decoder.parameters()),
        origin=_origin(trained.record),
        trust="" if stock else ", trust_remote_code=True",
        prompt='[{"role": "user", "content": "Hello"}]' if trained.record.get("only_conversations") else '"The"',
        notes="\n\n".join(note for note, applies in notes.items() if applies),
        training=_table({key: value for key, value in training.items() if isinstance(value, int | float)}),
        architecture=_table(architecture),
    )


def _origin(record: dict[str, Any]) -> str:
    run = record["config"]
    if record.get("published"):
        return "A published model, written out again by Capstan. Its authors' licence applies."
    if record.get("only_conversations"):
        return "A language model, trained with Capstan on the answers in conversations of the author's choice."
    if run.get("init_from"):
        return f"A language model, trained with Capstan on {_data(run)}, starting from an earlier model's weights."
    return (
        f"A base language model, pretrained with Capstan on {_data(run)}.\n"
        "It continues text, and has had no tuning for instructions or safety."
    )


def _data(run: dict[str, Any]) -> str:
    path = run["data"].get("path")
    if path is None:
        return "its built-in corpus of public-domain English"
    if str(path).partition(":")[0] == FINEWEB_EDU:
        return f"[FineWeb-Edu](https://huggingface.co/datasets/{FINEWEB_EDU}) (Hugging Face, ODC-By 1.0)"
    return "text of the author's choice"


def _table(rows: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        if value is None or isinstance(value, bool):
            return "on" if value else "off"
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}" if isinstance(value, float) else value

    return "\n".join(["| | |", "| --- | --- |", *(f"| {key} | {show(value)} |" for key, value in rows.items())])
