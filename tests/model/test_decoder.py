"""The whole decoder: what it must not mix, and that every fast path computes the same model."""

import copy
import random as randomness
import subprocess
import sys

import pytest
import torch
from omegaconf import OmegaConf

from capstan.config import compose
from losses import LinearCrossEntropy
from model import Decoder, DecoderConfig
from model.attention.backends.support import SUPPORT
from model.attention.key_shift import follows, shift_keys
from model.checks.flops import training_flops
from model.checks.probe import probe
from model.linear import Normed
from tests.accuracy import assert_as_accurate, relative_error
from tests.model.cases import CPU, CUDA, LEARNED, config, layout, select

IDS = torch.tensor([[1] * 5 + [2] * 11 + [3] * 6 + [0] * 2])
TOKENS = torch.randint(100, IDS.shape, generator=torch.Generator().manual_seed(0))


def states_and_gradients(decoder, tokens, ids):
    decoder.zero_grad()
    states = decoder(tokens, ids)
    upstream = torch.randn(states.shape, generator=torch.Generator().manual_seed(1)).to(states.device)
    (states * upstream).sum().backward()
    return [states.detach(), torch.cat([weight.grad.flatten() for weight in decoder.parameters()])]


@pytest.mark.parametrize("key_shift", [False, True])
def test_editing_a_document_changes_neither_its_neighbours_nor_its_past(key_shift):
    decoder, edited = Decoder(config(attention={"key_shift": key_shift})), TOKENS.clone()
    edited[0, [9, 15]] += 1
    changed = (decoder(TOKENS, IDS) != decoder(edited, IDS)).any(-1)[0]
    assert changed.nonzero().flatten().tolist() == list(range(9, 16))


def test_the_key_shift_takes_two_quarters_from_the_token_before_within_a_document():
    k = torch.arange(4.0)[None, :, None, None].expand(1, 4, 1, 8)
    shifted = shift_keys(k, follows(torch.tensor([[1, 1, 2, 2]])))
    assert shifted[0, :, 0].tolist() == [[0] * 8, [1, 1, 0, 0] * 2, [2] * 8, [3, 3, 2, 2] * 2]


def test_without_the_document_mask_training_sees_across_documents():
    decoder = Decoder(config(attention={"document_mask": False}))
    torch.testing.assert_close(decoder(TOKENS, IDS)[:, :22], decoder(TOKENS[:, :22]))


@pytest.mark.parametrize(
    "attention",
    [{}, {"chunk_size": 4}, {"window": 3}, {"rope_theta": 100.0}, {"document_mask": False}, {"key_shift": True}],
    ids=str,
)
def test_alone_a_text_does_not_depend_on_its_place(attention):
    decoder = Decoder(config(attention=attention)).double()
    torch.testing.assert_close(decoder(TOKENS, IDS, alone=True)[:, 5:16], decoder(TOKENS[:, 5:16]))


def test_activation_checkpointing_changes_nothing_with_dropout_on():
    results = []
    for switch in (False, True):
        torch.manual_seed(0)
        decoder = Decoder(config(attention={"dropout": 0.2}, activation_checkpointing=switch))
        results.append(states_and_gradients(decoder, TOKENS, IDS))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert torch.equal(decoder.eval()(TOKENS, IDS), decoder(TOKENS, IDS))


def test_llama_settings_give_the_logits_of_transformers_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"layers": 2, "width": 64, "heads": 4, "kv_heads": 2, "mlp.width": 96}
    cfg = compose(["experiment=llama", *(f"model.{key}={value}" for key, value in sizes.items())])
    decoder = Decoder(DecoderConfig.from_dict({**OmegaConf.to_container(cfg.model), "vocab_size": 128}))
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=128,
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
            initializer_range=0.2,
        )
    )
    for weight in llama.parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    weights = {"embedding.weight": llama.model.embed_tokens.weight, "norm.weight": llama.model.norm.weight - 1}
    for n, layer in enumerate(llama.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "attention_norm": layer.input_layernorm.weight - 1,
            "attention.qkv": torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
            "attention.out": attention.o_proj.weight,
            "mlp_norm": layer.post_attention_layernorm.weight - 1,
            "mlp.gate_up": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "mlp.down": mlp.down_proj.weight,
        }
        weights |= {f"blocks.{n}.{name}.weight": value for name, value in parts.items()}
    decoder.load_state_dict(weights)
    tokens = torch.randint(128, (2, 200))
    torch.testing.assert_close(decoder.logits(decoder(tokens)), llama(tokens).logits, atol=1e-4, rtol=0)


def test_learned_slopes_start_as_alibi_and_train():
    fixed, learned = Decoder(config()), Decoder(config(attention={"alibi": False, "score_mod": LEARNED}))
    slopes = learned.load_state_dict(fixed.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(*(states_and_gradients(decoder, TOKENS, IDS)[0] for decoder in (learned, fixed)))
    assert len(slopes) == 2 and all(learned.get_parameter(name).grad.all() for name in slopes)


@pytest.mark.gpu
def test_learned_slopes_get_the_reference_gradient_under_flex():
    plain = Decoder(config(4, 32, {"alibi": False, "score_mod": LEARNED, "approx_tanh": False}, compile=True)).cuda()
    fast, ids = copy.deepcopy(plain), layout(randomness.Random(0), 2, 200).cuda()
    assert fast.prepare(CUDA, torch.float32).attention == "flex"
    tokens = torch.randint_like(ids, 100)
    results = [states_and_gradients(decoder, tokens, ids) for decoder in (fast, plain.double())]
    assert max(map(relative_error, *results)) < 1e-4
    for ours, theirs in zip(fast.blocks, plain.blocks, strict=True):
        assert relative_error(*(block.attention.score_mod.log_slopes.grad for block in (ours, theirs))) < 1e-4


def on_gpu(name, **settings):
    attention = select(name) | {"softcap": 50.0 if SUPPORT[name].softcap else None} | settings.pop("attention", {})
    return pytest.param(CUDA, {"attention": attention, "compile": True} | settings, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("where", "settings"),
    [
        pytest.param(
            CPU, {"attention": {"backend": "inductor", "softcap": None}, "compile": True}, marks=pytest.mark.slow
        ),
        *(on_gpu(name) for name in SUPPORT if name != "reference"),
        on_gpu("flex", norm={"backend": "fla"}, attention={"rope_theta": 1e4}, activation_checkpointing=True),
        on_gpu("triton", compile=False),
        on_gpu("flex", attention={"window": [40, None]}, mlp={"width": 96, "activation": "relu2"}),
        on_gpu("triton", attention={"key_shift": True, "value_residual": True}),
        on_gpu("triton", attention={"value_embeddings": [None, "bigram", None, "token"], "output_gate": True}),
    ],
    ids=lambda value: str(value) if isinstance(value, torch.device) else value["attention"]["backend"],
)
def test_a_prepared_decoder_is_the_same_model_and_compiles_once(where, settings):
    dtype = torch.bfloat16 if where == CUDA else torch.float32
    fast = Decoder(config(4, 64, kv_heads=2, init_std=0.05, **settings)).to(where)
    plain, exact = copy.deepcopy(fast), copy.deepcopy(fast).double()
    plain.compute_dtype = dtype
    assert fast.prepare(where, dtype).left.keys() <= ({"mlp"} if "mlp" in settings else set())
    assert fast.state_dict().keys() == plain.state_dict().keys()
    random = randomness.Random(0)
    for batch in range(50 if where == CUDA else 2):
        ids = layout(random, 2, 256).to(where)
        tokens = torch.randint_like(ids, 100)
        with torch.compiler.set_stance("fail_on_recompile" if batch else "default"):
            results = states_and_gradients(fast, tokens, ids)
        if batch < 3:
            assert_as_accurate(results, *(states_and_gradients(d, tokens, ids) for d in (plain, exact)), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flex", "triton"])
def test_forward_and_backward_never_wait_for_the_gpu(backend):
    decoder, loss = Decoder(config(4, 64, select(backend), kv_heads=2, compile=True)).cuda(), LinearCrossEntropy()
    decoder.prepare(CUDA, torch.bfloat16)
    ids = layout(randomness.Random(0), 2, 256).cuda()
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            loss(decoder(ids, ids), decoder.head_weight, ids)[0].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert decoder.head_weight.grad.isfinite().all()


@pytest.mark.parametrize("attention", [{}, {"chunk_size": 4, "window": 3}, {"document_mask": False}], ids=str)
def test_flops_count_the_matrices_and_the_pairs_that_the_mask_allows(attention):
    decoder = Decoder(config(attention=attention, kv_heads=2))
    weights = sum(weight.numel() for weight in decoder.parameters() if weight.ndim == 2)
    pairs = decoder.mask(IDS).visible(24, 24, CPU).sum().item()
    assert training_flops(decoder.config, IDS[None]) == 6 * 22 * weights + 12 * 2 * 64 * pairs


def test_flops_follow_each_layers_mask_and_the_activations_shape():
    decoder = Decoder(config(attention={"window": [3, None]}, layers=3, mlp={"width": 96, "activation": "gelu"}))
    weights = 3 * (4 * 64 * 64 + 2 * 64 * 96) + 128 * 64
    pairs = sum(decoder.mask(IDS, layer=layer).visible(24, 24, CPU).sum().item() for layer in range(3))
    assert training_flops(decoder.config, IDS[None]) == 6 * 22 * weights + 12 * 64 * pairs


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("relu2", lambda x: x.clamp(min=0) ** 2),
        ("gelu", lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2),
        ({"_target_": "torch.nn.functional.leaky_relu", "negative_slope": 0.5}, lambda x: x.maximum(x / 2)),
        ({"_target_": "torch.nn.GLU"}, lambda x: x[..., :96] * x[..., 96:].sigmoid()),
    ],
)
def test_activations(activation, formula):
    mlp, x = Decoder(config(mlp={"width": 96, "activation": activation})).blocks[0].mlp, torch.randn(3, 64)
    torch.testing.assert_close(mlp(Normed(x), residual=x), x + formula(x @ mlp.gate_up.weight.T) @ mlp.down.weight.T)


def test_lists_repeat_over_the_layers():
    mixed = Decoder(config(layers=4, attention={"window": [3, 7, None], "rope_theta": [None, 50.0]}))
    x = mixed.embedding(TOKENS)
    for block, window, theta in zip(mixed.blocks, [3, 7, None, 3], [None, 50.0] * 2, strict=True):
        uniform = Decoder(config(attention={"window": window, "rope_theta": theta}))
        x, _ = block(x, uniform.embed(TOKENS, IDS, False, uniform.reference)[1])
    torch.testing.assert_close(mixed(TOKENS, IDS), mixed.norm(x))


def test_the_compile_grows_with_the_kinds_of_layer_and_not_with_their_number():
    decoder, graphs = Decoder(config(layers=9, attention={"window": [3, 7, None], "rope_theta": [50.0, 9.0, None]})), []
    decoder.prepare(CPU, torch.float32)

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    for block in decoder.blocks:
        block.compile(fullgraph=True, dynamic=False, backend=count)
    decoder(TOKENS, IDS)
    assert len(graphs) == 2  # with RoPE and without


def test_the_probe_follows_the_forward_pass_and_sees_saturation():
    decoder = Decoder(config(kv_heads=2, attention={"softcap": 5.0, "rope_theta": 100.0, "key_shift": True}))
    with torch.no_grad():
        decoder.blocks[1].attention.qkv.weight *= 30
        decoder.blocks[1].mlp.gate_up.weight *= 100
    found = probe(decoder, TOKENS, IDS)
    torch.testing.assert_close(
        found["log_partition"], decoder.logits(decoder(TOKENS, IDS))[0, :22].logsumexp(-1).mean()
    )
    assert found["max_score/layer_0"] < 5 < found["max_score/layer_1"]
    for name in ("scores_near_cap", "gates_near_cap"):
        assert found[f"{name}/layer_0"] == 0 and found[f"{name}/layer_1"] > 0.9


@pytest.mark.slow
def test_the_cpu_path_needs_neither_triton_fla_nor_lightning():
    program = (
        "import sys; sys.modules.update(triton=None, fla=None, lightning=None)\n"
        "import torch, model, losses\n"
        "decoder = model.Decoder(model.DecoderConfig(9, 1, 8, 1)); x = torch.ones(1, 4, dtype=torch.long)\n"
        "print(decoder.prepare(torch.device('cpu'), torch.float32).attention)\n"
        "losses.linear_cross_entropy(decoder(x), decoder.head_weight, x)[0].backward()"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "reference"
