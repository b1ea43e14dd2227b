"""Fine-tuning on answers, in answer tokens per second: `train.py` beside Transformers' Trainer.

    python -m benchmarks.finetune CORPUS

Both start from one folder: a Llama of SmolLM2-135M's shape with random weights, on GPT-2's vocabulary. The
conversations are cut from the corpus's validation text, at log-normal lengths. Both keep fp32 weights, compute in bf16,
clip the gradient and take a step of AdamW for about 32,768 tokens. Their first steps are not timed.
"""

import json
import lzma
import random
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.common import corpus_parser
from capstan.config import compose, text_override
from data import load_tokenizer
from data.chat.template import Chat
from data.order.packing import BestFit
from train import train

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
CONVERSATIONS, WARMUP_STEPS = 4000, 10
OURS = {"capstan": "finetune", "lora": "lora"}  # each with its recipe. Run one alone for its peak memory
# By name: the attention, and whether conversations are packed as Capstan's are, with the layers and the loss compiled.
THEIRS = {"padded": ("sdpa", False), "packed": ("sdpa", True), "packed_flex": ("flex_attention", True)}


def write_model(folder, corpus, layers):
    torch.manual_seed(0)
    settings = {"rms_norm_eps": 1e-5, "rope_theta": 1e5, "tie_word_embeddings": True, "use_cache": False}
    config = LlamaConfig(vocab_size=50304, num_hidden_layers=layers, **SHAPE, **settings)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    shutil.copy(corpus / "gpt2-tokenizer.json", folder / "tokenizer.json")


def write_conversations(path, corpus, length):
    """Gives each one's ids and labels. The median question has 250 characters, and the median answer 750."""
    with lzma.open(corpus / "valid.jsonl.xz", "rt") as lines:
        text = " ".join(json.loads(line)["text"] for line in lines)
    chat, draws, examples = Chat(load_tokenizer(str(corpus / "gpt2-tokenizer.json"))), random.Random(0), []

    def turn(role, median):
        size, start = int(median * length / 1024 * draws.lognormvariate(0, 0.7)) + 1, draws.randrange(len(text) // 2)
        return {"role": role, "content": text[start : start + size]}

    with path.open("w") as file:
        while len(examples) < CONVERSATIONS:
            messages = [turn("user", 250), turn("assistant", 750)]
            ids, asked = chat.encode(messages), len(chat.prompt(messages[:1]))
            if len(ids) <= length:
                examples.append({"input_ids": ids, "labels": [-100] * asked + ids[asked:]})
                file.write(json.dumps({"messages": messages}) + "\n")
    return examples


def time_capstan(root, options, recipe="finetune"):
    paths = {"init_from": "model", "data.path": "chats.jsonl", "run_dir": recipe, "cache_dir": "cache"}
    overrides = ["experiment=small", "data=default", f"+recipe={recipe}", "logger=none", "trainer.limit_val_batches=0"]
    overrides += [text_override(key, root / name) for key, name in paths.items()]
    overrides += [f"data.{key}={options.batch_size}" for key in ("global_batch_size", "batch_size")]
    overrides += [f"data.seq_len={options.length}", f"trainer.max_steps={WARMUP_STEPS + options.steps}"]
    overrides += ["callbacks.checkpoints=null", "callbacks.samples=null", "callbacks.local_metrics.plot=false"]
    overrides += ["callbacks.forgetting=null", "trainer.validate_at_start=false"]
    train(compose([*overrides, *options.overrides.split()]))
    summary = json.loads((root / recipe / "summary.json").read_text())
    return {
        "answer_tokens_per_s": round(summary["perf/mean_tokens_per_s"]),
        "peak_memory_mib": summary.get("perf/peak_memory_mib"),
        "paths": summary["paths"],
    }


def collated(examples, length=None):
    """Padded on the right, where a causal model needs no attention mask for it."""
    length = length or -(-max(len(each["input_ids"]) for each in examples) // 8) * 8
    fill = {"input_ids": 0, "labels": -100, "position_ids": 0}
    return {
        key: torch.tensor([each[key] + [fill[key]] * (length - len(each[key])) for each in examples])
        for key in examples[0]
    }


def packed_batches(examples, batch_size, length):
    """Whole conversations by best fit. Transformers keeps them apart by their `position_ids`."""
    packer = BestFit(np.array([len(each["input_ids"]) for each in examples]), length)
    layout, sequences = packer.layout(np.random.RandomState(0)), []
    for number in range(packer.rows):
        parts = [examples[piece[0]] for piece in layout(number)]
        sequence = {key: [token for part in parts for token in part[key]] for key in ("input_ids", "labels")}
        sequences.append(sequence | {"position_ids": [n for part in parts for n in range(len(part["labels"]))]})
    return [collated(sequences[at : at + batch_size], length) for at in range(0, packer.rows - batch_size, batch_size)]


def padded_batches(examples, batch_size, length):
    """Of conversations of nearly one length, which wastes less than the Trainer's own grouping by length does."""
    batches = [[]]
    for example in sorted(examples, key=lambda each: len(each["labels"])):
        if (len(batches[-1]) + 1) * len(example["labels"]) > batch_size * length:
            batches.append([])
        batches[-1].append(example)
    return [collated(batch) for batch in batches[:-1]]


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in (WARMUP_STEPS, args.max_steps):
            torch.get_device_module(args.device).synchronize()
            self.times.append(time.perf_counter())


def time_transformers(root, examples, attention, packed, options):
    model = LlamaForCausalLM.from_pretrained(root / "model", dtype=torch.float32, attn_implementation=attention)
    on_gpu, steps = torch.cuda.is_available(), WARMUP_STEPS + options.steps
    if packed and on_gpu:  # layer by layer, which spares the minutes that torch_compile=True takes for 30 layers
        for part in (*model.model.layers, model.model.norm):
            part.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    every = (packed_batches if packed else padded_batches)(examples, options.batch_size, options.length)
    batches = [every[n * len(every) // count] for count in (WARMUP_STEPS, options.steps) for n in range(count)]
    settings = {"max_steps": steps, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    settings |= {"bf16": on_gpu, "optim": "adamw_torch_fused", "logging_nan_inf_filter": False}  # the filter waits
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    clock, arguments = Clock(), TrainingArguments(root / "theirs", **settings)
    Trainer(model, arguments, data_collator=lambda batch: batch[0], train_dataset=batches, callbacks=[clock]).train()
    answers = sum(int((batch["labels"] >= 0).sum()) for batch in batches[WARMUP_STEPS:])
    return {"answer_tokens_per_s": round(answers / (clock.times[1] - clock.times[0]))}


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--cases", nargs="*", choices=[*OURS, *THEIRS], default=[*OURS, *THEIRS])
    parser.add_argument("--overrides", default="model.attention.backend=triton", help="for train.py")
    for name, default in (("layers", 30), ("batch-size", 32), ("length", 1024), ("steps", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_model(root / "model", options.corpus, options.layers)
        examples = write_conversations(root / "chats.jsonl", options.corpus, options.length)
        for name in options.cases:
            with redirect_stdout(sys.stderr):
                if name in OURS:
                    result = time_capstan(root, options, OURS[name])
                else:
                    result = time_transformers(root, examples, *THEIRS[name], options)
            print(json.dumps({"case": name, **result}), flush=True)
            torch.compiler.reset()


if __name__ == "__main__":
    main()
