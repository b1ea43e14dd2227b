"""Bad settings are refused with their fix, and each card gets paths that it can run."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from capstan.config import compose, resolve
from losses import LinearCrossEntropy
from model import Decoder, DecoderConfig, SettingError, choose_paths
from model.attention.backends.support import SUPPORT
from model.attention.backends.tiles import SAFE, flex_tiles, triton_tiles
from tests.model.cases import CPU, CUDA, LEARNED, config

ROOT = Path(__file__).parents[2]


def model_of(*overrides):
    return DecoderConfig.from_dict(resolve(compose(overrides))["model"] | {"vocab_size": 50257})


@pytest.fixture
def card(monkeypatch):
    """Pretend that the GPU is of some compute capability."""

    def pretend(*capability, shared_kib=99):
        properties = SimpleNamespace(shared_memory_per_block_optin=shared_kib * 1024)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "This card")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    return pretend


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.heads=5", "divisor of model.width=128, such as 1, 2, 4"),
        ("model.kv_heads=3", "divisor of model.heads=4"),
        ("model.layers=1.5", "whole number"),
        ("model.attention.softcap=0", "or null to turn it off"),
        ("model.mlp.up_cap=-1", "or null to turn it off"),
        ("model.attention.dropout=1", "below 1"),
        ("model.attention.alibi=maybe", "true or false"),
        ("model.attention.backend=fast", "one of auto, flex"),
        ("+model.attention.cap=3", "model.attention has: backend"),
        ("model.attention.backend=flex", "model.attention.backend=reference"),
        ("model.attention.backend=sdpa", "model.attention.softcap=null"),
        ("model.attention.sdpa_backends=[math]", "would ignore it"),
        ("model.attention.sdpa_backends=flash", "a list"),
        ("model.norm.backend=fla", "model.norm.backend=auto"),
        ("model.mlp.activation=swish", "one of situ_glu, relu2, gelu"),
        ("model.mlp.activation={_target_:torch.sum}", "must map"),
        ("model.mlp.activation={size:3}", "needs a _target_"),
        ("model.attention.window=[4,0]", "repeats over the layers"),
        ("model.attention.rope_theta=[]", "repeats over the layers"),
        ("model.fp8=true", "model.fp8=false"),
        ("model.cuda_graph=true", "model.cuda_graph=false"),
        ("model.width=12 model.attention.rope_theta=100", "pairs of channels"),
        ("+model.attention.score_mod._target_=nowhere.Mod", "PYTHONPATH"),
        ("+model.attention.score_mod._target_=math.sqrt", "torch.nn.Module"),
        (f"+model.attention.score_mod={{_target_:{LEARNED['_target_']},size:3}}", "size"),
    ],
)
def test_refusals(overrides, words):
    with pytest.raises(SettingError, match=re.escape(words)) as refusal:
        choose_paths(model_of(*overrides.split()), CPU, torch.float32)
    assert len(str(refusal.value).splitlines()) <= 3


@pytest.mark.parametrize(("experiment", "millions"), [("small", 124), ("llama", 124), ("medium", 358), ("large", 1005)])
def test_sizes(experiment, millions):
    with torch.device("meta"):
        decoder = Decoder(model_of(f"experiment={experiment}"))
    assert round(sum(weight.numel() for weight in decoder.parameters()) / 1e6) == millions


def test_the_classes_default_to_the_config_file():
    assert model_of("experiment=small") == DecoderConfig(50257, compile=True)


@pytest.mark.kernel
def test_a_modern_card_gets_the_fast_paths(card):
    card(9, 0)
    for overrides, attention, norm in [
        ([], "flex", "torch"),
        (["model.compile=false"], "flex", "fla"),
        (["model.attention.backend=sdpa", "model.attention.softcap=null"], "sdpa/cudnn", "torch"),
    ]:
        paths = choose_paths(model_of("experiment=small", *overrides), CUDA, torch.bfloat16)
        assert (paths.attention, paths.norm, paths.mlp) == (attention, norm, "triton fused")
    for overrides in ("model.mlp.backend=triton", "model.mlp.width=2047"):
        assert choose_paths(model_of("experiment=small", overrides), CUDA, torch.bfloat16).mlp == "triton"
    assert choose_paths(model_of("experiment=small"), CUDA, torch.float16).mlp == "triton"
    assert choose_paths(model_of("experiment=sdpa"), CUDA, torch.float32).attention == "sdpa/efficient"


@pytest.mark.kernel
def test_cuda_graphs_are_chosen_where_they_pay(card):
    card(9, 0)
    for overrides, chosen in {
        "experiment=small": True,
        "experiment=small model.cuda_graph=false": False,
        "experiment=small model.activation_checkpointing=true": False,
        "experiment=learned_alibi": False,
        "experiment=large": False,
        "experiment=large model.cuda_graph=true": True,
    }.items():
        assert choose_paths(model_of(*overrides.split()), CUDA, torch.bfloat16).cuda_graph == chosen, overrides


def test_a_card_without_bf16_is_told_what_works_there(card):
    card(7, 0)
    with pytest.raises(SettingError, match="experiment=fp16"):
        choose_paths(model_of("experiment=small"), CUDA, torch.bfloat16)
    paths = choose_paths(model_of("experiment=fp16"), CUDA, torch.float16)
    assert paths.describe() == {"attention": "sdpa/efficient", "norm": "torch", "mlp": "torch"}
    assert LinearCrossEntropy().prepare(CUDA, torch.float16) == "torch (chunked)"


def test_a_card_with_little_shared_memory_gets_small_tiles(card):
    card(8, 6)
    assert triton_tiles(CUDA, torch.bfloat16, 128) == SAFE
    assert flex_tiles(CUDA, torch.bfloat16, 128)["fwd_BLOCK_M"] == 128
    assert {flex_tiles(CUDA, *kind)["fwd_BLOCK_M"] for kind in ((torch.float32, 128), (torch.bfloat16, 256))} == {32}
    with pytest.raises(SettingError, match=r"8\.9"):
        choose_paths(model_of("experiment=small", "model.compile=false", "model.fp8=true"), CUDA, torch.bfloat16)


def test_only_what_changes_the_function_is_architecture():
    plain = config()
    assert config(attention={"backend": "triton"}, compile=True, kv_heads=4).architecture() == plain.architecture()
    assert config(attention={"window": 9}).architecture() != plain.architecture()
    assert DecoderConfig.from_dict(plain.to_dict()) == plain


def test_the_table_in_the_docs_is_the_table_in_the_code():
    page = (ROOT / "docs" / "attention.md").read_text()
    for name, support in SUPPORT.items():
        flags = (support.softcap, support.score_mod, support.dropout, support.kernel_options, support.cpu, support.fp32)
        sizes = support.head_dims
        heads = f"{sizes[0]}-{sizes[-1]}" + f", by {sizes.step}" * (sizes.step > 1) if sizes else "any"
        needs = ", ".join(["Triton"] * support.triton + ["Ampere"] * (support.capability == 8)) or "-"
        assert f"| `{name}` | {' | '.join('yes' if flag else '-' for flag in flags)} | {heads} | {needs} |" in page
