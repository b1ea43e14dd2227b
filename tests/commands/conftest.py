"""A real run, checkpoints of random models for every architecture switch, and the commands called in this process."""

import json
import sys
from functools import reduce
from types import SimpleNamespace

import pytest
import torch

from capstan.__main__ import main
from capstan.config import RECIPE
from capstan.run.storage.checkpoint_io import FORMAT_VERSION, write_checkpoint
from data import load_tokenizer
from data.tokenizer.encoding import train_bpe
from model import Decoder, DecoderConfig
from tests.runs.harness import TRAIN, Process

ROPE_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SWITCHES = {
    "default": {},
    "sizes": {"layers": 3, "width": 48, "heads": 3, "mlp.width": 40, "norm.eps": 0.01},
    "grouped, untied": {"kv_heads": 2, "tie_embeddings": False},
    "tight caps": {"attention.softcap": 1.0, "mlp.gate_cap": 0.5, "mlp.up_cap": 1.5},
    "cap first": {"attention.softcap": 1.0, "attention.order": "cap_then_alibi"},
    "chunks": {"attention.chunk_size": 7},
    "window": {"attention.window": 5, "attention.dropout": 0.1},
    "llama": {
        **dict.fromkeys(("attention.softcap", "mlp.gate_cap", "mlp.up_cap")),
        **{"attention.alibi": False, "attention.rope_theta": 100.0, "attention.document_mask": False},
    },
    "learned slopes": {"attention.score_mod": {"_target_": "model.attention.score_mods.LearnedAlibi"}},
    "value residual": {"attention.value_residual": True, "kv_heads": 1, "layers": 3},
    "relu2, layers of three kinds": {
        **{"mlp.activation": "relu2", "layers": 4},
        **{"attention.window": [3, 9, None], "attention.rope_theta": [100.0, None, None]},
    },
    "torch's activation": {"mlp.activation": {"_target_": "torch.nn.PReLU"}},
    "key shift": {"attention.key_shift": True, "attention.rope_theta": 100.0, "kv_heads": 2},
    "value embeddings, gate": {
        **{"attention.value_embeddings": ["token", "bigram", None], "attention.bigram_rows": 97, "layers": 3},
        **{"attention.output_gate": True, "attention.value_residual": True, "kv_heads": 2},
    },
    "head size, q and k norms, bias": {
        **{"attention.head_dim": 12, "attention.qk_norm": True, "attention.qkv_bias": True},
        **{"attention.rope_theta": 100.0, "attention.rope_scaling": ROPE_SCALING, "dropout": 0.1},
    },
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCORE_MOD = """
from pathlib import Path
import torch

Path(__file__).with_suffix(".imported").touch()

class ByPlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.tensor(3.0), persistent=False)

    def forward(self, score, b, h, i, j):
        return score + self.size * torch.sin(j * (1.0 + b))
"""


@pytest.fixture
def switches():
    return SWITCHES


@pytest.fixture(params=SWITCHES.values(), ids=SWITCHES)
def switch(request):
    return request.param


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def saved(tmp_path):
    """Save a random model whose every weight matters. Gives its `path`, and the `decoder` as training builds it."""

    def save(changes=(), tokenizer=None, seq_len=32, edit=lambda decoder: None, precision="32-true"):
        tokenizer = tokenizer or load_tokenizer("bytes")
        values = {"layers": 2, "width": 32, "heads": 4, "mlp": {"width": 48}, "attention": {}, "norm": {}}
        for key, value in dict(changes).items():
            *groups, name = key.split(".")
            reduce(dict.get, groups, values)[name] = value
        config = DecoderConfig.from_dict(values | {"vocab_size": tokenizer.vocab_size})
        torch.manual_seed(0)
        decoder = Decoder(config).requires_grad_(False).eval()
        for name, weight in decoder.named_parameters():
            weight.add_(torch.randn_like(weight) * (1.5 if "blocks" in name else 1) * weight.shape[-1] ** -0.5)
        edit(decoder)
        record = {"format_version": FORMAT_VERSION, "model": config.to_dict(), "tokenizer": tokenizer.state()}
        record["config"] = {"data": {"seq_len": seq_len}, "trainer": {"precision": precision}}
        weights = {f"decoder.{name}": weight for name, weight in decoder.state_dict().items()}
        path = tmp_path / f"{len(list(tmp_path.glob('*.ckpt')))}.ckpt"
        write_checkpoint({"state_dict": weights, "global_step": 1, "capstan": record}, path)
        return SimpleNamespace(path=path, decoder=decoder, tokenizer=tokenizer)

    return save


@pytest.fixture
def chat_tokenizer(tmp_path):
    """The folder of a byte-level BPE with a template, its markers, and a pad token."""
    backend = train_bpe(["Hi, the user and the assistant of the system sail in 1984."] * 9, 290).backend
    backend.add_special_tokens(["<|pad|>", "<|im_start|>", "<|im_end|>"])
    (folder := tmp_path / "chat").mkdir()
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    config |= {"additional_special_tokens": ["<|im_start|>", "<|im_end|>"], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def own_score_mod(tmp_path, monkeypatch):
    """A user's score mod that reads the row and the column. Importing it leaves the file `imported`."""
    (tmp_path / "by_place.py").write_text(SCORE_MOD)
    monkeypatch.syspath_prepend(tmp_path)
    target = "by_place.ByPlace"
    changes = {"attention.score_mod": {"_target_": target}}
    yield SimpleNamespace(target=target, changes=changes, imported=tmp_path / "by_place.imported")
    sys.modules.pop("by_place", None)


@pytest.fixture
def capstan(capsys):
    """Run a command. Gives its `out` and `err`."""

    def call(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return call


@pytest.fixture
def refused(capstan, capsys):
    """Run a command that must be refused in a few lines. Gives those."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            capstan(*arguments)
        out, err = capsys.readouterr()
        assert stop.value.code == 1 and not out
        message = err[err.index("Error: ") :]
        assert len(message.splitlines()) <= 4
        return message

    return call


@pytest.fixture
def jsonl(tmp_path):
    def write(name, rows):
        rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run of `smoke` with a BPE of its own and a validation file, in a process of its own."""
    root = tmp_path_factory.mktemp("run")
    for name, numbers in (("train", range(300)), ("valid", range(300, 320))):
        texts = [f"Ship {n} of Åland" + f" sails on day {n % 7}," * (1 + n % 11) + " ☃" for n in numbers]
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in texts))
    overrides = [
        *("experiment=smoke", f"run_dir={root}/run", f"cache_dir={root}/cache", "model.attention.chunk_size=24"),
        *(f"data.path={root}/train.jsonl", f"data.valid_path={root}/valid.jsonl", "data.text_field=body"),
        *("data.tokenizer=bpe", "data.vocab_size=280", "callbacks.samples.every_n_steps=8"),
        r'callbacks.samples.prompts=["Ship \${x} [b]","1984"]',
    ]
    output = Process([*TRAIN, *overrides], root / "log", {}, RECIPE).finish()
    (root / "train.jsonl").unlink()  # the commands need the checkpoint alone
    summary = json.loads((root / "run" / "summary.json").read_text())
    return SimpleNamespace(path=root / "run", valid=root / "valid.jsonl", summary=summary, stderr=output)


@pytest.fixture
def exported(capstan, tmp_path, monkeypatch):
    """Export a checkpoint. Gives the `folder`, and the `model` and `tokenizer` that Transformers loads from it."""
    transformers = pytest.importorskip("transformers")
    modules = str(tmp_path.parent / "hub-modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)

    def export(checkpoint, *keys):
        folder = tmp_path / "exported"
        assert capstan("export", f"checkpoint={checkpoint}", f"out={folder}", *keys).out == f"{folder}\n"
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, trust_remote_code=True, output_loading_info=True
        )
        assert not any(info.values())
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer)

    return export
