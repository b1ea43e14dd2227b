"""Every backend computes the configured attention, output and gradients, or refuses it."""

import random as randomness
from dataclasses import replace

import pytest
import torch

from model import Decoder, SettingError
from model.attention.backends.support import SETTINGS, SUPPORT, choose_attention
from model.attention.mask import Mask
from model.attention.reference import Reference, reference_attention
from model.attention.score_mods import LearnedAlibi
from model.backends.paths import build_backend
from tests.accuracy import assert_as_accurate, relative_error, with_gradients
from tests.model.cases import CPU, CUDA, LEARNED, config, layout, select

LENGTHS = (1, 127, 129, 192, 1025)


def check(name, settings, ids, dtype, device, scale=1.0, from_text_start=False, qkv=None):
    """Compare one backend with the fp64 reference."""
    ids, attention = ids.to(device), settings.attention
    mask = Mask(ids, True, attention.chunk_size, attention.window, from_text_start)
    if qkv is None:
        qkv = torch.randn(*ids.shape, settings.heads + 2 * settings.key_heads, settings.head_dim, device=device)
    qkv = (qkv * scale).to(dtype)
    upstream = torch.randn(*ids.shape, settings.heads, settings.head_dim, device=device).to(dtype)
    custom = LearnedAlibi(settings.heads).to(device).requires_grad_(False) if attention.score_mod else None
    reference = Reference(settings, device, dtype)

    def exact(qkv):
        return reference_attention(*reference.split(qkv), reference.scoring(custom), mask).out.transpose(1, 2)

    def plain(qkv):
        q, k, v = reference.split(qkv, repeat=True)
        b, h, i, j = (torch.arange(size, device=device) for size in (*q.shape[:3], k.shape[2]))
        scores = (q @ k.mT * settings.head_dim**-0.5).float()
        scores = reference.scoring(custom).score_mod(settings.heads)(scores, b, h[:, None, None], i[:, None], j)
        visible = mask.visible(len(i), len(j), device)
        return ((scores.to(dtype).masked_fill(~visible, -3e4).softmax(-1) * visible) @ v).transpose(1, 2)

    truth, baseline = with_gradients(exact, [qkv.double()], upstream), with_gradients(plain, [qkv], upstream)
    backend = build_backend(name, settings, device, dtype)
    if name == "inductor" and device.type == "cuda" and dtype == torch.float32:
        baseline, dtype = with_gradients(plain, [qkv], upstream), torch.float16  # TF32 is on now, with fp16's digits
    results = with_gradients(lambda qkv: backend.attend(qkv, backend.plan(mask, ids), custom, 0.0), [qkv], upstream)
    assert_as_accurate(results, baseline, truth, dtype)
    assert not results[0][ids == 0].any() and not results[1][ids == 0].any()


def draw(seed, name, lengths, dtypes):
    """Shapes, a layout and switches. Most draws keep to what the backend has; the others must be refused."""
    random, support = randomness.Random(f"{name} {seed}"), SUPPORT[name]
    careless = random.random() < 0.2
    attention = {
        "softcap": random.choice([None, 1.0, 50.0, 100.0]) if support.softcap or careless else None,
        "score_mod": random.choice([None, None, LEARNED]) if support.score_mod or careless else None,
        "alibi": random.random() < 0.75,
        "order": random.choice(["alibi_then_cap", "cap_then_alibi"]),
        "approx_tanh": random.random() < 0.5,
        "chunk_size": random.choice([None, None, 7, 100]),
        "window": random.choice([None, None, 5, 90]),
    }
    heads, key_heads = random.choice([(1, 1), (2, 2), (3, 1), (4, 2), (6, 2)])
    settings = config(heads, random.choice([32, 48, 64, 128]), attention | select(name), kv_heads=key_heads)
    ids = layout(random, random.randint(1, 3), lengths[seed % len(lengths)])
    dtype = random.choice([d for d in dtypes if d != torch.float32 or support.fp32 or careless])
    return settings, ids, dtype, {"scale": random.choice([1.0, 2.0]), "from_text_start": random.random() < 0.5}


def matches_or_refuses(name, seed, device, lengths, dtypes):
    settings, ids, dtype, options = draw(seed, name, lengths, dtypes)
    support = SUPPORT[name]
    lacking = any(getattr(settings.attention, key) and not getattr(support, key) for key in SETTINGS)
    if lacking or (dtype == torch.float32 and not support.fp32) or (device == CPU and not support.cpu):
        with pytest.raises(SettingError, match=name):
            choose_attention(settings, device, dtype)
    else:
        assert choose_attention(settings, device, dtype) == name
        check(name, settings, ids, dtype, device, **options)


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, seed) for name in SUPPORT if name != "inductor" for seed in range(15)]
    + [pytest.param("inductor", seed, marks=pytest.mark.slow) for seed in range(4)],
)
def test_on_the_cpu(name, seed):
    matches_or_refuses(name, seed, CPU, (33, 127, 129, 1, 192), [torch.float32, torch.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "seed"), [(name, seed) for name in SUPPORT for seed in range(5 if name == "inductor" else 10)]
)
def test_on_the_gpu(name, seed):
    matches_or_refuses(name, seed, CUDA, LENGTHS, [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])


@pytest.mark.kernel
@pytest.mark.parametrize("seed", range(16))
def test_triton_kernels(seed, device):
    settings, ids, dtype, options = draw(100 + seed, "triton", (1, 127, 129, 192), [torch.float16])
    attention = replace(settings.attention, score_mod=None)
    if seed % 3 == 0:
        # fp32 has bf16's range, so like bf16 it takes the path without a running maximum. It is held to fp32's
        # accuracy, which only the exact tanh has.
        attention, dtype = replace(attention, approx_tanh=False), torch.float32
    check("triton", replace(settings, attention=attention), ids, dtype, device, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "flex"])
def test_the_tiles_for_cards_with_little_shared_memory(name, monkeypatch):
    monkeypatch.setattr("model.attention.backends.tiles.is_hopper", lambda device: False)
    monkeypatch.setattr("model.attention.backends.tiles.shared_memory_kib", lambda device: 99)
    check(name, config(2, 128), layout(randomness.Random(0), 2, 300), torch.bfloat16, CUDA)


@pytest.mark.kernel
@pytest.mark.hopper
def test_hoppers_tiles_on_several_groups_of_rows(device, monkeypatch, gpu_rounding):
    monkeypatch.setattr("model.attention.backends.tiles.is_hopper", lambda device: True)
    settings = config(2, 128, kv_heads=1)
    check("triton", settings, layout(randomness.Random(0), 6, 70), torch.bfloat16, device)


@pytest.mark.kernel
def test_triton_skips_only_keys_that_do_not_count(device):
    settings = config(8, 32, {"softcap": 2.0, "order": "cap_then_alibi", "approx_tanh": False}, kv_heads=4)
    check("triton", settings, torch.ones(1, 260, dtype=torch.long), torch.float32, device, scale=3.0)


@pytest.mark.kernel
@pytest.mark.parametrize("cap", [50.0, pytest.param(None, marks=pytest.mark.gpu)])
def test_the_backward_pass_skips_distant_keys_unless_a_query_attends_to_them(cap, device):
    """Head 0 has a slope of 1/2. One query, in the last span but one, finds a key in the first."""
    from model.attention.backends.triton_backend import triton_attention

    settings = config(8, 16, {"softcap": cap, "approx_tanh": False}, kv_heads=2)
    ids, qkv = torch.ones(1, 300, dtype=torch.long, device=device), torch.randn(1, 300, 12, 16, device=device)
    qkv[0, :, [0, 8], 0] = 0
    qkv[0, 200, 0, 0] = qkv[0, 40, 8, 0] = 18.0  # a score of 81, against a bias of -80
    check("triton", settings, ids, torch.float32, device, qkv=qkv)
    plan = build_backend("triton", settings, device, torch.float32).plan(Mask(ids), ids)
    furthest = triton_attention(qkv, *plan, 8, cap or 0.0, True, False, False)[2]
    assert furthest[0].tolist() == [0, 0, 64, 32, 192] and not furthest[7].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "head_dim", "alibi", "length"), [(6, 128, True, 1500), (12, 64, True, 1500), (1, 128, False, 8400)]
)
def test_triton_on_one_long_document(heads, head_dim, alibi, length):
    """The last has more spans of queries than the dk and dv kernel searches at once."""
    ids = torch.ones(1, length, dtype=torch.long)
    check("triton", config(heads, head_dim, {"alibi": alibi}), ids, torch.bfloat16, CUDA)


@pytest.mark.parametrize(
    "name", [pytest.param("triton", marks=pytest.mark.kernel), pytest.param("flex", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("cap", [1.0, 60.0])
def test_scores_that_saturate_the_cap(name, cap, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    ids = torch.tensor([[1] * 90 + [2] * 38, [0] * 128])
    check(name, config(2, 64, {"softcap": cap}), ids, dtype, device, scale=3 * cap**0.5)


CHANGES = {
    "softcap": {"softcap": 1.0},
    "score_mod": {"score_mod": LEARNED},
    "dropout": {"dropout": 0.5},
    "alibi": {"alibi": False},
    "window": {"window": [4, None]},
    "chunk_size": {"chunk_size": 8},
    "document_mask": {"document_mask": False},
    "rope_theta": {"rope_theta": [None, 100.0]},
}


@pytest.mark.parametrize(
    ("name", "where"),
    [("reference", CPU), ("sdpa/math", CPU), pytest.param("inductor", CPU, marks=pytest.mark.slow)]
    + [pytest.param(name, CUDA, marks=pytest.mark.gpu) for name in SUPPORT if not SUPPORT[name].cpu],
    ids=str,
)
def test_no_backend_ignores_a_setting(name, where):
    """A setting is refused by its name, or it moves the backend's output as it moves the reference's."""
    dtype = torch.bfloat16 if where == CUDA else torch.float32
    ids = torch.tensor([[1] * 40 + [2] * 88], device=where)
    tokens = torch.randint_like(ids, 100)

    def states(backend, changes):
        torch.manual_seed(0)
        decoder = Decoder(config(2, 32, {"softcap": None} | changes | select(backend), init_std=0.15)).to(where)
        decoder.backend = build_backend(choose_attention(decoder.config, where, dtype), decoder.config, where, dtype)
        decoder.compute_dtype = dtype
        with torch.set_grad_enabled(backend == "inductor"):  # it rewrites dropout only in a graph that trains
            return decoder(tokens, ids).detach().float()

    unchanged = states(name, {})
    for setting, changes in CHANGES.items():
        try:
            moved = states(name, changes) - unchanged
        except SettingError as refusal:
            assert f"model.attention.{setting}=null" in str(refusal)
            continue
        expected = states("reference", changes) - states("reference", {})
        assert moved.norm() > 0.05 * unchanged.norm(), setting
        assert setting == "dropout" or relative_error(moved, expected) < (0.25 if where == CUDA else 1e-3), setting


def test_only_flex_takes_kernel_options():
    for name in SUPPORT.keys() - {"flex"}:
        with pytest.raises(SettingError, match="kernel_options=null"):
            choose_attention(
                config(attention={"softcap": None, "kernel_options": {"a": 1}} | select(name)), CPU, torch.bfloat16
            )


@pytest.mark.parametrize(
    ("name", "where"),
    [(name, CPU) for name, support in SUPPORT.items() if support.dropout and support.cpu and name != "inductor"]
    + [pytest.param("inductor", CPU, marks=pytest.mark.slow)]
    + [pytest.param(name, CUDA, marks=pytest.mark.gpu) for name, support in SUPPORT.items() if support.dropout],
    ids=str,
)
def test_dropout_drops_that_share_of_weights_and_the_gradient_follows(name, where):
    """With one-hot values the output is the weights themselves."""
    dtype = torch.bfloat16 if where == CUDA else torch.float32
    backend = build_backend(name, config(2, 64, {"softcap": None, "alibi": False}), where, dtype)
    ids = torch.ones(4, 64, dtype=torch.long, device=where)
    qkv = torch.zeros(4, 64, 6, 64, dtype=dtype, device=where)
    qkv[:, :, 4:] = torch.eye(64, device=where)[:, None]
    plan = backend.plan(Mask(ids), ids)
    weights, grad = with_gradients(lambda x: backend.attend(x, plan, None, 0.25), [qkv], torch.ones_like(qkv[:, :, :2]))
    kept = weights.float() * torch.arange(1, 65, device=where)[:, None, None] * 0.75
    torch.testing.assert_close(kept, kept.round().clamp(0, 1), atol=0.02, rtol=0)
    assert kept.sum().item() / (4 * 2 * 64 * 65 / 2) == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(grad[:, :, 4:, 0].float(), weights.float().sum(1).mT, atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_each_sdpa_kernel_runs_when_asked_for_also_from_a_warm_cache():
    marks = {"cudnn": "cudnn", "flash": "pytorch_flash", "efficient": "fmha_cutlass"}
    ids = torch.ones(2, 256, dtype=torch.long, device=CUDA)
    qkv = torch.randn(2, 256, 6, 64, device=CUDA, dtype=torch.bfloat16, requires_grad=True)
    for kernel in ["flash", "cudnn", "efficient", "math"] * 2:
        torch.compiler.reset()
        backend = build_backend(f"sdpa/{kernel}", config(2, 64, {"softcap": None}), CUDA, qkv.dtype)
        attend, plan = torch.compile(backend.attend, fullgraph=True), backend.plan(Mask(ids), ids)
        attend(qkv, plan, None, 0.0).sum().backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            attend(qkv, plan, None, 0.0).sum().backward()
            torch.cuda.synchronize()
        names = [event.name for event in profile.events() if not event.name.startswith("triton")]
        assert names and {name for name, mark in marks.items() if mark in " ".join(names)} == {kernel} - {"math"}, names
