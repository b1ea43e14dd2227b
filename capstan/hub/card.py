"""The model card. But for the name of a published base, it is made of numbers and fixed words: it holds no path."""

import re
from typing import Any

from capstan.inference.llama import model_type
from capstan.inference.trained import Trained

FINEWEB_EDU = "HuggingFaceFW/fineweb-edu"
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
{base_model}tags:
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
In training, a special token's name inside a text was ordinary text. `split_special_tokens=True` reads a text so."""
PADDING = """\
The logits include the rows that pad the vocabulary, and `suppress_tokens` in `generation_config.json` keeps `generate`
from choosing them."""


def model_card(trained: Trained, stock: bool = False) -> str:
    config, run, metrics = trained.trained_as, trained.record["config"], trained.record.get("metrics", {})
    sampled = " from a sampled softmax" if "train/sampled_softmax" in metrics else ""
    adapters = run.get("model", {}).get("lora", {})
    training = {
        "optimizer steps": trained.step,
        "optimizer steps planned": trained.record.get("steps"),
        "training tokens": metrics.get("tokens"),
        "tokens a sequence": trained.seq_len,
        "sequences a step": run["data"].get("global_batch_size"),
        "peak learning rate": run.get("optim", {}).get("lr"),
        "rank of the adapters, now merged": adapters.get("rank"),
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
        base_model=f'base_model: "{_base_name(trained)}"\n' if trained.base.get("on_hub") else "",
        kind=model_type(config).capitalize() if stock else "Capstan decoder",
        parameters=sum(weight.numel() for weight in trained.decoder.parameters()),
        origin=_origin(trained),
        trust="" if stock else ", trust_remote_code=True",
        prompt='[{"role": "user", "content": "Hello"}]' if trained.record.get("only_conversations") else '"The"',
        notes="\n\n".join(note for note, applies in notes.items() if applies),
        training=_table({key: value for key, value in training.items() if isinstance(value, int | float)}),
        architecture=_table(architecture),
    )


def _base_name(trained: Trained) -> str:
    return re.sub(r"[^\w./ -]", "", trained.base.get("name", ""))


def _origin(trained: Trained) -> str:
    record, run = trained.record, trained.record["config"]
    name = _base_name(trained)
    base = f"[{name}](https://huggingface.co/{name})" if trained.base.get("on_hub") else f"`{name}`"
    if record.get("published"):
        return f"The published model {base}, written out again by Capstan. Its authors' licence applies."
    data = "the answers in conversations of the author's choice" if record.get("only_conversations") else _data(run)
    if name:
        return f"A language model, fine-tuned from {base} with Capstan on {data}. That model's licence applies."
    if trained.base or run.get("init_from"):
        return f"A language model, trained with Capstan on {data}, starting from an earlier model's weights."
    if record.get("only_conversations"):
        return f"A language model, trained with Capstan on {data}."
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
