"""Fine-tuning Qwen2, Qwen3 and Llama 3: the recipe's defaults, and what an export keeps of the base."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from callbacks import forgetting
from capstan.config import RECIPE, compose, resolve
from capstan.config.epochs import steps_for_epochs
from capstan.config.parts import build_data
from capstan.inference.trained import load
from capstan.run.storage.logs import read_log
from model.optim import OptimConfig
from tests.commands.families import CHATS, FAMILIES, QUIET, logit_difference, publish
from train import train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def tune(jsonl, tmp_path):
    """Fine-tune for two steps. Gives the run's folder."""

    def run(base, *overrides):
        command = [*QUIET, "+recipe=finetune", f"init_from={base}", f"data.path={jsonl('chats.jsonl', CHATS)}"]
        train(compose([*command, f"run_dir={tmp_path}/run", "resume=auto", "trainer.max_steps=2", *overrides]))
        return tmp_path / "run"

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_after_the_import_and_after_a_trained_export(family, chat_tokenizer, tune, exported, capsys):
    base = publish(chat_tokenizer, family)
    imported = logit_difference(chat_tokenizer, base)
    run = tune(chat_tokenizer, "optim.lr=0.03", "callbacks.samples=null", "callbacks.forgetting=null")
    theirs = exported(run)
    trained = logit_difference(run, theirs.model)
    print(f"{family}: logits differ by {imported:.1g} after the import, and by {trained:.1g} after the export")
    assert max(imported, trained) < 1e-4 < logit_difference(run, base)
    assert type(theirs.model) is type(base) and not list(theirs.folder.glob("*.py"))
    assert theirs.model.config.rope_parameters == base.config.rope_parameters
    assert theirs.tokenizer("We sail in 1984.", add_special_tokens=False).input_ids == load(run).tokenizer.encode(
        "We sail in 1984."
    )


@pytest.mark.slow
def test_an_export_keeps_the_context_dtype_and_stop_tokens_of_the_base_and_names_it(
    chat_tokenizer, tune, exported, capstan, tmp_path
):
    in_cache = shutil.copytree(chat_tokenizer, tmp_path / "models--some--model" / "snapshots" / "abc")
    publish(in_cache, "qwen3", torch.bfloat16, stop_ids=[7, 9])
    run = tune(in_cache)
    train(compose([f"resume={run}", "trainer.max_steps=3"]))
    theirs = exported(run)
    assert theirs.model.config.max_position_embeddings == theirs.tokenizer.model_max_length == 512
    assert {weight.dtype for weight in load_file(theirs.folder / "model.safetensors").values()} == {torch.bfloat16}
    assert theirs.model.dtype == torch.bfloat16 and {7, 9} < set(theirs.model.generation_config.eos_token_id)
    card = ModelCard.load(theirs.folder / "README.md")
    assert card.data.base_model == "some/model" and str(tmp_path) not in card.text
    capstan("export", f"checkpoint={run}", f"out={tmp_path}/exact", "dtype=float32", "max_length=40")
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exact")
    assert exact.config.max_position_embeddings == 40 and logit_difference(run, exact) < 1e-4


def test_a_fine_tune_of_a_fine_tune_still_takes_the_published_architecture(chat_tokenizer, tune, tmp_path):
    publish(chat_tokenizer, "llama3")
    first = tune(chat_tokenizer, "callbacks.forgetting=null").rename(tmp_path / "first")
    second = load(tune(first, "callbacks.forgetting=null"))
    assert second.trained_as == load(first).trained_as and (second.base["name"], second.max_length) == ("chat", 512)


def test_generate_and_chat_stop_where_the_published_model_does(chat_tokenizer, capstan, monkeypatch):
    publish(chat_tokenizer, "qwen2")
    keys = f"checkpoint={chat_tokenizer}", "temperature=0", "max_new_tokens=9"
    monkeypatch.setattr("capstan.commands.chat._typed", lambda: ["Hi"])
    assert capstan("generate", *keys, "prompt=Hi").out != "Hi\n" and capstan("chat", *keys).out != "\n"
    (chat_tokenizer / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(999))}))
    assert capstan("generate", *keys, "prompt=Hi").out == "Hi\n" and capstan("chat", *keys).out == "\n"


@pytest.mark.parametrize("recipe", ["finetune", "lora"])
def test_the_recipes_set_back_what_was_tuned_for_pretraining(recipe):
    tuned, plain = (resolve(compose([f"experiment={name}", f"+recipe={recipe}"])) for name in ("speedrun", "small"))
    assert tuned["optim"] == plain["optim"]
    assert (tuned["loss"]["sampled_softmax"], tuned["loss"]["fp8"], tuned["model"]["fp8"]) == (None, False, False)


def test_a_run_validates_first_samples_held_out_prompts_and_resumes_under_its_own_defaults(chat_tokenizer, tune):
    publish(chat_tokenizer, "qwen2")
    earlier = ["optim.lr=3e-4", "optim.warmup=0.03", "data.prefer_conversations=false"]  # the recipe as it was
    run = tune(chat_tokenizer, "data.valid_fraction=0.1", *earlier)
    rows = list(read_log(run / "metrics.jsonl"))
    assert rows[0]["step"] == 0 and "val/loss" in rows[0]
    prompts = {row["prompt"] for row in read_log(run / "samples.jsonl")}
    assert len(prompts) == 3 and prompts < {chat["prompt"] for chat in CHATS}
    optim = load(tune(chat_tokenizer, "trainer.max_steps=3")).record["config"]["optim"]
    assert (optim["lr"], optim["warmup"], optim["warmup_steps"]) == (3e-4, 0.03, None)


@pytest.mark.parametrize(("rows", "batch", "steps"), [(3, 3, 3), (10, 6, 5), (50, 8, 18)])
def test_the_batch_shrinks_so_that_little_data_gets_its_epochs(jsonl, rows, batch, steps):
    command = ["experiment=smoke", "+recipe=finetune", "data.seq_len=48", f"data.path={jsonl('a.jsonl', CHATS[:rows])}"]
    command.append(f"data.valid_path={jsonl('b.jsonl', CHATS[-1:])}")
    for typed, expected in (([], (steps, batch)), (["data.global_batch_size=2"], (3 * rows // 2, 2))):
        cfg = compose([*command, *typed])
        config = resolve(cfg)
        found = steps_for_epochs(cfg, config, build_data(config, None), resumed=False)
        assert (found, config["data"]["global_batch_size"]) == expected


def test_a_warmup_of_ones_own_replaces_the_recipes():
    usual, own = (resolve(compose(["+recipe=lora", *typed]))["optim"] for typed in ([], ["optim.warmup=0.3"]))
    assert "warmup to step 50," in OptimConfig.from_dict(usual).describe(100)
    assert "warmup to step 30," in OptimConfig.from_dict(own).describe(100)


@pytest.mark.slow
def test_forgetting_is_logged_and_remarked_on_when_large(tune, tmp_path, capsys, monkeypatch):
    train(compose([*QUIET, f"run_dir={tmp_path}/base"]))
    assert "val/forgetting" not in load(tmp_path / "base").record["metrics"]
    monkeypatch.setattr(forgetting, "QUIZ", {f"Question {n}?": "" for n in range(6)})  # any answer is right
    metrics = load(tune(tmp_path / "base", "optim.lr=1e-6")).record["metrics"]
    assert abs(metrics["val/forgetting"]) < 0.01 and metrics["val/answers_lost"] == 0
    assert "forgotten" not in capsys.readouterr().err
    forgetting.QUIZ.update({"Question 0?": "☃", "Question 1?": "☃", "Question 2?": "☃"})
    metrics = load(tune(tmp_path / "base", "optim.lr=1", "trainer.max_steps=6")).record["metrics"]
    assert metrics["val/forgetting"] > 0.2 and metrics["val/answers_lost"] == 0.5
    warning = capsys.readouterr().err.partition("has forgotten much")[2]
    assert f"rose by {metrics['val/forgetting']:.2f}" in warning and "fails 50% of the 6" in warning


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["finetune", "lora"])
def test_smollm2_learns_a_style_from_20_conversations_and_keeps_its_facts(recipe, capstan, tmp_path):
    lines = (RECIPE / "benchmarks" / "pirate.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_text("".join(lines[:20]))
    (tmp_path / "valid.jsonl").write_text("".join(lines[20:]))
    run = tmp_path / "run"
    command = [f"+recipe={recipe}", f"init_from={SMOL}", "logger=none", f"run_dir={run}"]
    command += [f"data.path={tmp_path}/train.jsonl", f"data.valid_path={tmp_path}/valid.jsonl"]
    command += ['callbacks.samples.prompts=["What is the capital of France?"]', "callbacks.samples.temperature=0"]
    loss = train(compose([*command, "callbacks.samples.max_new_tokens=24", "trainer.val_check_interval=null"]))
    rows = list(read_log(run / "metrics.jsonl"))
    (sample,) = read_log(run / "samples.jsonl")
    size = (run / "checkpoints" / "last.ckpt").stat().st_size
    print(f"{recipe}: loss {rows[0]['val/loss']:.3f} to {loss:.3f}, {sample['continuation']!r}, {size:,} bytes")
    assert loss < rows[0]["val/loss"] - 0.1 and "Paris" in sample["continuation"]
    assert rows[-1]["val/answers_lost"] <= forgetting.LARGE["val/answers_lost"]
    assert recipe == "finetune" or size < 269_060_552 / 10  # the base's model.safetensors
