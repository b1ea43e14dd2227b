"""Runs with low-rank adapters: what they train and save, and what they need of their base."""

import json
import shutil

import pytest
import torch

from capstan.config import compose
from capstan.inference.trained import load
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from model import Decoder, DecoderConfig
from model.decoder import plain_decoder
from model.lora import only_adapters
from tests.commands.families import CHATS, QUIET, logit_difference, publish
from train import train


@pytest.fixture
def adapt(jsonl, tmp_path):
    """Train adapters for four steps, with a checkpoint after two. Gives the run's folder."""

    def run(base, *overrides, name="run", recipe="lora"):
        command = [*QUIET, f"+recipe={recipe}", f"init_from={base}", f"data.path={jsonl('chats.jsonl', CHATS)}"]
        command += ["trainer.max_steps=4", "callbacks.checkpoints.every_n_steps=2", "trainer.val_check_interval=2"]
        command += [
            "optim.lr=0.01",
            "optim.warmup_steps=1",
            "callbacks.forgetting=null",
            "callbacks.health.every_n_steps=2",
        ]
        train(compose([*command, f"run_dir={tmp_path / name}", "resume=auto", *overrides]))
        return tmp_path / name

    return run


def test_adapters_start_at_nothing_train_alone_and_merge():
    config = {"vocab_size": 50, "layers": 2, "width": 32, "heads": 4, "mlp": {"width": 48}}
    torch.manual_seed(0)
    adapted = Decoder(DecoderConfig.from_dict(config | {"lora": {"rank": 4, "alpha": 2.0}}))
    adapters = only_adapters(dict(adapted.named_parameters()))
    assert len(adapters) == 2 * 4 * 2
    assert {name for name, weight in adapted.named_parameters() if weight.requires_grad} == adapters.keys()
    base = {name: weight for name, weight in adapted.state_dict().items() if name not in adapters}
    tokens = torch.arange(20)[None]
    assert torch.equal(adapted(tokens), plain_decoder(DecoderConfig.from_dict(config), base)(tokens))
    down = adapted.blocks[1].mlp.down
    torch.nn.init.normal_(down.lora_b)
    merged = plain_decoder(adapted.config, adapted.state_dict())
    expected = base["blocks.1.mlp.down.weight"] + 0.5 * down.lora_b @ down.lora_a
    torch.testing.assert_close(merged.blocks[1].mlp.down.weight, expected)
    assert torch.equal(merged(tokens), adapted(tokens)) and merged.state_dict().keys() == base.keys()


def test_adapted_blocks_share_one_compile():
    decoder = Decoder(DecoderConfig.from_dict({"vocab_size": 50, "layers": 3, "width": 24, "lora": {"rank": 2}}))
    torch.compiler.reset()
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    for block in decoder.blocks:
        block.compile(backend=record, fullgraph=True)
    decoder(torch.arange(9)[None]).square().sum().backward()
    assert len(graphs) == 1 and decoder.blocks[0].attention.qkv.lora_b.grad.any()


def test_a_run_saves_only_adapters_resumes_exactly_and_exports_what_eval_scores(
    chat_tokenizer, adapt, exported, capstan, jsonl, tmp_path, capsys
):
    base = publish(chat_tokenizer, "qwen3")
    run = adapt(chat_tokenizer)
    assert "failed" not in capsys.readouterr().err
    last = read_checkpoint(run)
    assert last["state_dict"].keys() == only_adapters(last["state_dict"]).keys()
    assert len(last["optimizer_states"][0]["state"]) == len(last["state_dict"])

    train(compose([f"resume={run}/checkpoints/step-000002.ckpt", f"run_dir={tmp_path}/again"]))
    torch.testing.assert_close(read_checkpoint(tmp_path / "again")["state_dict"], last["state_dict"], atol=0, rtol=0)

    assert json.loads(capstan("eval", f"checkpoint={run}").out)["loss"] == pytest.approx(
        last["capstan"]["metrics"]["val/loss"], abs=1e-5
    )
    theirs = exported(run)
    assert type(theirs.model) is type(base)
    assert logit_difference(run, theirs.model) < 1e-4 < logit_difference(run, base)
    text = f"data.path={jsonl('other.jsonl', CHATS[:9])}", "data.seq_len=64"
    losses = [json.loads(capstan("eval", f"checkpoint={each}", *text).out)["loss"] for each in (run, theirs.folder)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_a_base_that_is_missing_or_has_changed_is_refused(chat_tokenizer, adapt, capstan, refused, tmp_path):
    publish(chat_tokenizer, "qwen2")
    run = adapt(chat_tokenizer)
    command = ["generate", f"checkpoint={run}", "prompt=Hi", "max_new_tokens=5"]
    text = capstan(*command).out
    moved = shutil.copytree(chat_tokenizer, tmp_path / "moved")
    publish(chat_tokenizer, "qwen2", seed=1)
    assert f"{chat_tokenizer}, has changed" in refused(*command)
    with pytest.raises(Refusal, match="has changed"):
        train(compose([f"resume={run}", "trainer.max_steps=5"]))
    shutil.rmtree(chat_tokenizer)
    assert f"{chat_tokenizer}, is missing" in refused(*command)
    assert capstan(*command, f"base={moved}").out == text
    with pytest.raises(Refusal, match=f"ln -s /PATH/TO/COPY {chat_tokenizer}$"):
        adapt(run, name="merged", recipe="finetune")
    chat_tokenizer.symlink_to(moved)
    assert load(adapt(run, "trainer.max_steps=1", name="merged", recipe="finetune")).step == 1
    chat_tokenizer.unlink()
    train(compose([f"run_dir={run}", "resume=auto", f"init_from={moved}", "trainer.max_steps=5"]))
    assert load(run).step == 5


@pytest.mark.slow
def test_a_new_run_goes_on_with_the_adapters_or_merges_them(adapt, tmp_path):
    train(compose([*QUIET, f"run_dir={tmp_path}/base", "trainer.max_steps=1"]))
    first = adapt(tmp_path / "base")
    for recipe in ("lora", "finetune"):
        second = adapt(first, "optim.lr=1e-12", "trainer.max_steps=1", name=recipe, recipe=recipe)
        torch.testing.assert_close(load(second).decoder.state_dict(), load(first).decoder.state_dict())
    shutil.rmtree(first)
    assert load(tmp_path / "lora").step == 1
    shutil.rmtree(tmp_path / "base")
    assert load(tmp_path / "finetune").step == 1


def test_adapters_need_a_base():
    with pytest.raises(Refusal, match="init_from="):
        train(compose([*QUIET, "+recipe=lora"]))


@pytest.mark.gpu
def test_the_kernels_and_a_cuda_graph_train_adapters_as_the_plain_code_does(adapt, tmp_path, capsys):
    sizes = "model.width=128", "model.heads=2", "model.mlp.width=256", "callbacks.samples=null"
    train(compose([*QUIET, *sizes, f"run_dir={tmp_path}/base", "trainer.max_steps=1"]))
    plain = load(adapt(tmp_path / "base", *sizes, "optim.lr=0.003", name="plain"))
    fast = ["trainer.accelerator=cuda", "trainer.precision=bf16-mixed", "model.attention.backend=triton"]
    run = adapt(tmp_path / "base", *sizes, "optim.lr=0.003", *fast, "model.cuda_graph=true")
    said = capsys.readouterr().err
    assert "cuda graph" in said and "; left" not in said and "failed" not in said
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["val/loss"]
    gains = [first - each.record["metrics"]["val/loss"] for each in (plain, load(run))]
    assert gains[0] > 0.2 and gains[1] == pytest.approx(gains[0], rel=0.05)
