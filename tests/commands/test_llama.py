"""Published Llamas in, and stock ones out, held to Transformers."""

import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from capstan.config import compose
from capstan.inference.llama import settings_in_the_way
from capstan.inference.trained import load
from capstan.refusal import Refusal
from data.chat.template import Chat
from model.mlp import layer
from tests.commands.conftest import SWITCHES
from tests.commands.families import logit_difference
from tests.data.stand_in_hub import StandInHub, point_client_at
from train import train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "We sail in 1984."}]
QUIET = ("experiment=smoke", "logger=none", "callbacks.samples=null", "callbacks.local_metrics.plot=false")


@pytest.fixture
def llama(chat_tokenizer):
    """Put a random Llama beside the tokenizer, in bf16 as most are published. Gives it in fp32."""

    def publish(shard="1GB", **settings):
        size = tokenizers.Tokenizer.from_file(str(chat_tokenizer / "tokenizer.json")).get_vocab_size()
        settings = {"vocab_size": size, "num_key_value_heads": 2, "rope_theta": 500.0, "rms_norm_eps": 0.01} | settings
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **settings)).requires_grad_(False)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.25).copy_(weight.bfloat16())
        model.save_pretrained(chat_tokenizer, max_shard_size=shard)
        for file in chat_tokenizer.glob("*.safetensors"):
            save_file({name: weight.bfloat16() for name, weight in load_file(file).items()}, file)
        return model.eval()

    return publish


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("settings", [{"tie_word_embeddings": True}, {"shard": "40kB"}, {"vocab_size": 400}])
def test_a_published_llama_has_its_logits_and_its_text(llama, chat_tokenizer, capstan, settings):
    theirs, tokenizer = llama(**settings), transformers.AutoTokenizer.from_pretrained(chat_tokenizer)
    assert logit_difference(chat_tokenizer, theirs) < 1e-4
    unused = list(range(len(tokenizer), theirs.config.vocab_size)) or None
    ids = torch.tensor([tokenizer("Hi, we").input_ids])
    written = theirs.generate(ids, max_new_tokens=9, eos_token_id=None, suppress_tokens=unused)
    out = capstan("generate", f"checkpoint={chat_tokenizer}", "prompt=Hi, we", "temperature=0", "max_new_tokens=9").out
    assert out == tokenizer.decode(written[0]).rstrip("\ufffd") + "\n"


def test_a_text_opens_as_the_models_own_tokenizer_opens_it(llama, chat_tokenizer, exported, jsonl, tmp_path):
    llama()
    backend = tokenizers.Tokenizer.from_file(str(chat_tokenizer / "tokenizer.json"))
    start = backend.token_to_id("<|im_start|>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", None, [("<|im_start|>", start)]
    )
    backend.save(str(chat_tokenizer / "tokenizer.json"))
    rows = [{"messages": [{"role": "user", "content": f"Hi {n}"}, MESSAGES[1]]} for n in range(200)]
    command = [*QUIET, "+recipe=finetune", f"init_from={chat_tokenizer}", f"data.path={jsonl('chats.jsonl', rows)}"]
    train(compose([*command, f"run_dir={tmp_path}/run", "trainer.max_steps=1", "callbacks.forgetting=null"]))
    for model in (chat_tokenizer, tmp_path / "run"):
        theirs = exported(model)
        assert load(str(model)).begin("Hi") == backend.encode("Hi").ids == theirs.tokenizer("Hi").input_ids
        shutil.rmtree(theirs.folder)


def test_fine_tuning_takes_all_from_the_model_resumes_and_exports_a_llama(
    llama, chat_tokenizer, jsonl, exported, tmp_path
):
    before = llama(tie_word_embeddings=True)
    rows = [{"messages": [{"role": "user", "content": f"Hi {n}"}, MESSAGES[1]]} for n in range(200)]
    command = [*QUIET, "+recipe=finetune", f"init_from={chat_tokenizer}", f"data.path={jsonl('chats.jsonl', rows)}"]
    command += [f"run_dir={tmp_path}/run", "resume=auto"]
    train(compose([*command, "trainer.max_steps=1", "optim.lr=1e-12"]))
    assert logit_difference(tmp_path / "run", before) < 1e-4
    train(compose([*command, "trainer.max_steps=2"]))
    for file in chat_tokenizer.iterdir():
        file.unlink()
    train(compose([f"resume={tmp_path}/run", "trainer.max_steps=4"]))
    trained, theirs = load(str(tmp_path / "run")), exported(tmp_path / "run")
    assert trained.step == 4 and trained.trained_as.attention.document_mask
    assert type(theirs.model) is transformers.LlamaForCausalLM and not list(theirs.folder.glob("*.py"))
    assert logit_difference(tmp_path / "run", theirs.model) < 1e-4 < logit_difference(tmp_path / "run", before)
    ids = Chat(trained.tokenizer).encode(MESSAGES)
    assert theirs.tokenizer.apply_chat_template(MESSAGES).input_ids == ids
    assert theirs.tokenizer(theirs.tokenizer.apply_chat_template(MESSAGES, tokenize=False)).input_ids == ids


def test_an_override_changes_a_published_architecture_and_no_optimizer_comes_with_it(llama, chat_tokenizer):
    llama()
    command = ["experiment=speedrun", f"init_from={chat_tokenizer}", "model.attention.rope_theta=7"]
    model = compose(command).model
    assert (model.attention.rope_theta, model.attention.key_shift, model.width) == (7, False, 32)
    with pytest.raises(Refusal, match="no optimizer state"):
        train(compose([*QUIET, command[1], "+recipe=anneal"]))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"model_type": "qwen2"}, "lack model.layers.0.self_attn.q_proj.bias"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}, "mrope_section"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias, mlp_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE scaling"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3 RoPE scaling without factor"),
        ({"head_dim": 16}, "q_proj.weight is [32, 32]"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"vocab_size": 100}, "its tokenizer has"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "such as model.layers.1"),
        ({"intermediate_size": 8}, "gate_proj.weight is [40, 32]"),
        ({"tie_word_embeddings": True}, "is not the embedding"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(llama, chat_tokenizer, refused, changes, named):
    llama()
    edit_config(chat_tokenizer, **changes)
    assert named in refused("generate", f"checkpoint={chat_tokenizer}", "prompt=a")


def test_only_whole_safetensors_of_the_folder_are_read(llama, chat_tokenizer, refused):
    llama()
    weights, command = chat_tokenizer / "model.safetensors", ["eval", f"checkpoint={chat_tokenizer}"]
    assert "data.path" in refused(*command)
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "weights of" in refused(*command)
    weights.rename(chat_tokenizer / "pytorch_model.bin")
    assert "no model.safetensors" in refused(*command)
    (chat_tokenizer / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "names other files" in refused(*command)


def open_on_the_hub(name):
    try:
        return load(name).tokenizer.chat_template
    except Refusal as error:
        return str(error)


@pytest.mark.slow
def test_the_hub_gives_weights_only_after_the_config_has_passed_and_only_once(llama, chat_tokenizer, tmp_path):
    llama()
    with StandInHub() as hub:
        for name, changes in (("a/plain", {}), ("a/biased", {"mlp_bias": True})):
            edit_config(chat_tokenizer, **changes)
            hub.publish(name, {file.name: file.read_bytes() for file in chat_tokenizer.iterdir()})
        setup = hub.url, str(tmp_path / "hf")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), point_client_at, setup) as client:
            assert "mlp_bias" in client.submit(open_on_the_hub, "a/biased").result()
            assert "does not exist here" in client.submit(open_on_the_hub, "a/misspelt").result()
            assert hub.downloads() == ["config.json"]
            assert "<|im_start|>" in client.submit(open_on_the_hub, "a/plain").result()
            hub.requests.clear()
            assert "<|im_start|>" in client.submit(open_on_the_hub, "a/plain").result() and not hub.requests
        hub.shutdown()


def test_only_the_llama_switches_make_a_llama(saved, switch):
    in_the_way = settings_in_the_way(saved(SWITCHES["llama"] | switch).decoder.config)
    free = ("layers", "width", "heads", "kv_heads", "tie_embeddings", "mlp.width", "norm.eps", "attention.order")
    free += ("attention.dropout", "attention.bigram_rows", "dropout")
    free += ("attention.head_dim", "attention.qk_norm", "attention.rope_scaling")
    changed = {key for key, value in switch.items() if key not in free and value != SWITCHES["llama"].get(key)}
    changed -= set() if switch.get("attention.qk_norm") else {"attention.qkv_bias"}  # no class has both
    assert {setting.partition("=")[0].removeprefix("model.") for setting in in_the_way} == changed


@pytest.mark.parametrize("format", ["llama", "gguf"])
def test_another_model_is_refused_with_the_settings_in_the_way(saved, refused, tmp_path, format):
    message = refused("export", f"checkpoint={saved().path}", f"out={tmp_path}/out", f"format={format}")
    for setting in ("attention.softcap=50.0", "attention.alibi=true", "attention.rope_theta=null", "mlp.up_cap=25.0"):
        assert f"model.{setting}" in message
    assert not (tmp_path / "out").exists()


def test_edited_code_is_no_llama(llama, chat_tokenizer, saved, capstan, refused, tmp_path, monkeypatch):
    llama()
    monkeypatch.setattr(layer, "cap", lambda x, limit: x.clamp(max=7))
    command = ["generate", f"checkpoint={chat_tokenizer}", "prompt=a", "max_new_tokens=1"]
    assert "no longer computes a Llama" in refused(*command)
    assert "no longer computes a Llama" in capstan(*command, "allow_code_change=true").err
    command = ["export", f"checkpoint={saved(SWITCHES['llama']).path}", f"out={tmp_path}/out"]
    assert "has been edited" in refused(*command, "format=gguf")
    assert "has been edited" in capstan(*command).err and (tmp_path / "out" / "modeling_capstan.py").exists()


def test_a_llama_can_take_its_code_along_and_state_another_length(saved, capstan, tmp_path):
    capstan(
        "export",
        f"checkpoint={saved(SWITCHES['llama']).path}",
        f"out={tmp_path}/out",
        "format=capstan",
        "max_length=99",
    )
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["model_type"], config["max_position_embeddings"]) == ("capstan", 99)


@pytest.mark.slow
def test_smollm2_matches_transformers_before_and_after_training(jsonl, exported, tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    differences = [logit_difference(SMOL, theirs)]
    rows = [{"messages": [{"role": "user", "content": f"Hi {n}"}, MESSAGES[1]]} for n in range(100)]
    command = [*QUIET, "+recipe=finetune", f"init_from={SMOL}", f"data.path={jsonl('chats.jsonl', rows)}"]
    train(compose([*command, f"run_dir={tmp_path}/run", "trainer.max_steps=2", "data.global_batch_size=1"]))
    export = exported(tmp_path / "run", "dtype=float32")
    differences.append(logit_difference(tmp_path / "run", export.model))
    print("Largest differences in a logit:", differences)
    assert max(differences) < 1e-3 < logit_difference(tmp_path / "run", theirs)
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(MESSAGES).input_ids
    assert Chat(load(str(tmp_path / "run")).tokenizer).encode(MESSAGES) == ids
    assert export.tokenizer.apply_chat_template(MESSAGES).input_ids == ids
