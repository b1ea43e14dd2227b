"""Small published models of each family, with random weights."""

import json

import tokenizers
import torch
import transformers

from capstan.inference.trained import load
from tests.commands.conftest import ROPE_SCALING

FAMILIES = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "llama3": {"model_type": "llama", "head_dim": 16, "rope_scaling": {"rope_type": "llama3", **ROPE_SCALING}},
}
QUIET = ("experiment=smoke", "logger=none", "callbacks.local_metrics.plot=false", "callbacks.samples.max_new_tokens=4")
CHATS = [{"prompt": f"Hi {n}", "completion": f"We sail in {1900 + n}."} for n in range(100)]


def publish(folder, family, dtype=torch.float32, stop_ids=None, seed=0):
    """Put a model beside the tokenizer in `folder`, with every bias and norm off its initial value."""
    from capstan.hub.gguf_file import SPLITTINGS

    described = json.loads((folder / "tokenizer.json").read_text())
    steps, whole_words = SPLITTINGS["llama-bpe" if family == "llama3" else "qwen2"]
    described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [s | {"trim_offsets": False} for s in steps]}
    described["normalizer"] = None if family == "llama3" else {"type": "NFC"}
    described["model"]["ignore_merges"] = whole_words
    (folder / "tokenizer.json").write_text(json.dumps(described))
    settings = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 512}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 500.0, "rms_norm_eps": 0.01}
    settings |= {"vocab_size": tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()}
    settings |= json.loads(json.dumps(FAMILIES[family]))  # Transformers changes what it is given
    config = transformers.AutoConfig.for_model(**settings, eos_token_id=stop_ids)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.25)
    model.to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logit_difference(checkpoint, theirs, text="Hi, we sail in 1984. " * 4):
    trained = load(str(checkpoint))
    tokens = torch.tensor([trained.begin(text)])
    size = trained.tokenizer.vocab_size
    ours = trained.decoder.logits(trained.decoder(tokens))
    return (ours[..., :size] - theirs(tokens).logits[..., :size]).abs().max().item()
