"""All that follows from the layer contract, for layers that Capstan does not know."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from model import Decoder, DecoderConfig, SettingError, choose_paths
from model.checks.fingerprint import fingerprint, same_function, training_fingerprint
from model.checks.flops import training_flops
from model.checks.probe import probe
from model.checks.soundness import doubts
from model.generation.generator import Generator, Sampling
from model.mlp.layer import MLP
from tests.model import own_layers
from tests.model.cases import CPU, config, select
from tests.model.own_layers import named

IDS = torch.tensor([[1] * 5 + [2] * 11 + [3] * 6 + [0] * 2])
TOKENS = torch.randint(100, IDS.shape, generator=torch.Generator().manual_seed(0))


def opening_lines(dtype=torch.float32, **settings):
    return Decoder(config(2, 8, **settings)).prepare(CPU, dtype).describe()


def at(layer, special, usual):
    return [special if number == layer else usual for number in range(12)]


@pytest.mark.parametrize(
    "layer", [n if n in (0, 5, 11) else pytest.param(n, marks=pytest.mark.slow) for n in range(12)]
)
def test_a_leak_is_warned_of_in_any_layer(layer):
    peek, across = named("Peek"), named("Recurrent")
    if layer % 2:
        later = opening_lines(layers=12, mixer=at(layer, peek, "attention"))
        neighbours = opening_lines(layers=12, mlp={"layer": at(layer, across, "dense")})
    else:
        later = opening_lines(layers=12, mlp={"layer": at(layer, peek, "dense")})
        neighbours = opening_lines(layers=12, mixer=at(layer, across, "attention"))
    assert "sees later tokens" in later["warning"] and f"Peek in layer {layer})" in later["warning"]
    assert "neighbours" in neighbours["warning"] and f"Recurrent in layer {layer})" in neighbours["warning"]


def test_an_edit_that_leaks_in_the_last_layer_is_warned_of():
    class Edited(Decoder):
        def __init__(self, config):
            super().__init__(config)
            self.blocks[-1].mlp.register_forward_hook(lambda module, inputs, out: out + 0.01 * out.roll(-1, 1))

    assert "sees later tokens" in Edited(config(layers=12)).prepare(CPU, torch.float32).warning


@pytest.mark.parametrize("start", [16, 70, 200])
def test_a_leak_that_begins_late_in_a_text_is_warned_of(start):
    decoder = Decoder(config(2, 8, mixer=named("LatePeek", start=start)))
    assert "sees later tokens" in decoder.prepare(CPU, torch.float32, seq_len=256).warning
    assert bool(doubts(decoder)) == (start < 48)  # the miniature's longest text


def test_a_layer_that_updates_its_buffers_passes_the_trials_and_runs_once_a_pass():
    decoder = Decoder(config(mlp={"layer": [named("Tracking"), "dense"]}, activation_checkpointing=True))
    paths = decoder.prepare(CPU, torch.float32)
    assert not paths.warning and not paths.left and "updates its buffers" in str(paths.notes)
    decoder(TOKENS, IDS).sum().backward()
    assert decoder.blocks[0].mlp.calls == 1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [("shape", r"It got \[\d+, 64, 16\], and returned \[\d+, 64, 3\]"), ("pair", "not a tuple"), ("loss", "gave size")],
)
def test_a_wrong_output_is_explained(mistake, words):
    assert training_fingerprint(config(mixer=named("Mistaken", mistake=mistake)))  # a run records that first
    with pytest.raises(SettingError, match=f"Mistaken.forward .*{words}"):
        opening_lines(mixer=named("Mistaken", mistake=mistake))


def test_a_leak_in_training_alone_is_warned_of():
    assert "sees later tokens" in opening_lines(mixer=named("Peek", in_eval=False))["warning"]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_sound_layers_get_no_warning(dtype):
    mixers, mlps = [named("Conv"), "delta", "attention"], [named("Sparse"), "experts", "dense"]
    lines = opening_lines(dtype, layers=12, mixer=mixers, mlp={"layer": mlps}, dropout=0.1)
    assert "warning" not in lines and "checks" not in lines
    assert lines["delta"] == "layers 1, 4, 7, 10: torch" and lines[mlps[0]["_target_"]] == "layers 0, 3, 6, 9: torch"


def test_stock_modules_run_in_bf16():
    decoder = Decoder(config(mixer=[named("Conv"), named("Recurrent")], mlp={"layer": named("Keeping")}))
    expected = decoder(TOKENS, IDS)
    decoder.prepare(CPU, torch.bfloat16)
    states = decoder(TOKENS, IDS)
    assert states.dtype == torch.bfloat16 and (states - expected).norm() < 0.03 * expected.norm()
    states.sum().backward()
    assert all(weight.grad is not None for weight in decoder.parameters())


def test_a_layer_that_no_copy_on_the_cpu_can_run_is_checked_where_it_trains():
    sound, leaky = (opening_lines(torch.bfloat16, mixer=named("OnlyInHalf", only_in=n)) for n in (9, 1))
    assert "warning" not in sound and "does not run on the CPU" in sound[named("OnlyInHalf")["_target_"]]
    assert "OnlyInHalf in layer 1" in leaky["warning"]
    settings = config(mixer=named("OnlyInHalf"))
    assert len(fingerprint(settings)) == 17
    assert training_flops(settings, IDS) == 6 * 22 * (2 * (64 * 64 + 3 * 64 * 96) + 128 * 64)


def test_edited_code_that_cannot_run_on_the_cpu_is_not_checked_and_the_run_says_so(monkeypatch):
    def only_on_a_gpu(self, x, residual):
        raise ValueError("Pointer argument cannot be accessed")

    monkeypatch.setattr(MLP, "forward", only_on_a_gpu)
    assert "could not be checked" in opening_lines()["checks"] and fingerprint(config()) == []


def test_a_subclass_that_the_checks_cannot_build_is_remarked_on():
    class Other(Decoder):
        def __init__(self, config, more):
            super().__init__(config)

    assert "TypeError" in Other(config(), 1).prepare(CPU, torch.float32).describe()["checks"]


def test_attention_keeps_its_backend_and_its_switches_behind_another_mixer():
    attention = {"softcap": None, "value_residual": True, "value_embeddings": "bigram"} | select("sdpa/math")
    decoder = Decoder(config(layers=4, attention=attention, mixer=[named("Conv"), "attention"]))
    lines = decoder.prepare(CPU, torch.float32).describe()
    assert lines["attention"] == "sdpa/math" and "no value embedding" in lines[named("Conv")["_target_"]]
    assert decoder.blocks[1].attention.value_mix is None and decoder.blocks[3].attention.value_mix is not None


def test_a_model_without_attention_or_a_dense_mlp_names_neither():
    lines = opening_lines(attention={"backend": "triton"}, mixer="delta", mlp={"layer": "experts"})
    assert list(lines) == ["norm", "delta", "experts"]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (named("Conv"), "torch (compiled)"),
        (named("Recurrent"), "cannot trace it whole"),
        (named("Choosy"), "cannot trace it whole"),
        (named("Counting"), "sets an attribute"),
        (named("Keeping"), "sets an attribute"),
        ({"_target_": "delta"}, "says that it cannot be compiled"),
    ],
)
def test_a_block_is_compiled_only_if_its_layers_allow(layer, words):
    decoder = Decoder(config(mixer=[layer, "attention"], compile=True))
    assert words in decoder.prepare(CPU, torch.float32).describe()[layer["_target_"]]
    assert [block._compiled_call_impl is not None for block in decoder.blocks] == ["(compiled)" in words, True]


@pytest.mark.parametrize(("factor", "words"), [(1.0, ": quick"), (1.1, ": torch; left quick, since its output")])
def test_a_layers_own_backend_must_prove_itself(factor, words):
    layer = named("WithBackend", factor=factor)
    decoder = Decoder(config(mixer=layer))
    assert words in decoder.prepare(CPU, torch.float32).describe()[layer["_target_"]]
    assert decoder.blocks[0].attention.fast == (factor == 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mixer": "mamba"}, "model.mixer must be attention, delta, {_target_"),
        ({"mixer": []}, "model.mixer must be"),
        ({"mixer": {"taps": 3}}, "needs a _target_"),
        ({"mixer": {"_target_": "absent.Layer"}}, "cannot be imported"),
        ({"mixer": {"_target_": "os.getcwd"}}, "subclass of torch.nn.Module"),
        ({"mixer": {"_target_": "torch.nn.Identity"}}, "forward must take .self, x, context."),
        ({"mixer": named("Konv")}, "spelled"),
        ({"mixer": {"_target_": "dense"}}, "other slot"),
        ({"mixer": named("Conv", tap=3)}, "does not fit the arguments of Conv"),
        ({"mixer": named("NeedsGPU")}, "needs a CUDA GPU"),
        ({"mlp": {"layer": {"_target_": "experts", "active": 9}}}, "more than its 8 experts"),
    ],
)
def test_a_wrong_layer_is_refused_before_anything_runs(settings, words):
    with pytest.raises(SettingError, match=words):
        choose_paths(config(**settings), CPU, torch.float32)


@pytest.mark.parametrize(
    ("mixer", "step"),
    [
        (named("StatefulConv"), "eager"),
        (named("GrowingConv"), "eager, since the model's code gives other results at a fixed shape"),
        (named("Conv"), "the whole text again, since the mixer Conv keeps no state"),
        ("delta", "eager"),
    ],
)
def test_generation_gives_the_tokens_that_it_gives_without_a_cache(mixer, step):
    attention = {"value_embeddings": "bigram", "key_shift": True, "rope_theta": 100.0}
    settings = config(layers=3, attention=attention, mixer=[mixer, "attention"], mlp={"layer": "experts", "width": 32})
    generator = Generator(Decoder(settings).double().eval())
    assert generator.paths["step"] == step
    prompts, sampling = [[5], [1, 2, 3, 4, 5, 6, 7]], Sampling(12, temperature=1.0)
    expected = generator.generate(prompts, (), sampling, batch_size=1, cached=False)
    assert generator.generate(prompts, (), sampling) == generator.generate(prompts, (), sampling) == expected


@pytest.mark.parametrize(
    "settings",
    [{}, {"mlp": {"layer": "experts", "width": 64}}, {"mixer": "delta"}, {"mixer": [named("Pairs"), named("Conv")]}],
    ids=["dense", "experts", "delta", "own"],
)
def test_flops_are_those_that_pytorch_counts_in_a_forward_pass(settings):
    decoder, length = Decoder(config(**settings)).requires_grad_(False), 100
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        decoder.logits(decoder(torch.randint(100, (1, length))))
    masked_pairs = 2 * length * (length - 1) // 2 if decoder.has_attention else 0  # the reference computes them too
    counted = counter.get_total_flops() - 4 * 64 * masked_pairs
    assert training_flops(decoder.config, torch.ones(1, length)) == pytest.approx(3 * counted)


def test_the_probe_survives_a_kept_loss_and_a_model_without_attention():
    decoder = Decoder(config(mixer="delta", mlp={"layer": [named("Keeping"), "dense"]}))
    decoder(TOKENS, IDS)
    assert set(probe(decoder, TOKENS, IDS)) == {"log_partition", "gates_near_cap/layer_1"}


def test_the_fingerprint_follows_a_layer_that_runs_only_in_fp32(monkeypatch):
    settings = config(mlp={"layer": named("Sparse")})
    before = fingerprint(settings)
    monkeypatch.setattr(own_layers.nn, "ReLU", torch.nn.GELU)
    assert not same_function(fingerprint(settings), before)


@pytest.mark.parametrize("edit", ["dropout", "gradient", "extra loss", "init"])
def test_the_training_fingerprint_sees_what_inference_does_not(edit, monkeypatch):
    settings = config(mlp={"layer": ["dense", named("Sparse")]})
    before, forward = (fingerprint(settings), training_fingerprint(settings)), MLP.forward
    assert training_fingerprint(settings) == before[1]
    edits = {
        "dropout": (MLP, "forward", lambda self, *x, **y: torch.dropout(forward(self, *x, **y), 0.5, self.training)),
        "gradient": (MLP, "forward", lambda self, x, residual: forward(self, x, residual.detach())),
        "extra loss": (own_layers.Sparse.__init__, "__defaults__", (0.2,)),
        "init": (torch, "randn", torch.rand),
    }
    monkeypatch.setattr(*edits[edit])
    assert same_function(fingerprint(settings), before[0])
    assert not same_function(training_fingerprint(settings), before[1])


def test_dropout_falls_on_both_branches_and_never_on_the_residual_stream():
    decoder = Decoder(config(layers=1, dropout=0.5))
    block, (x, context) = decoder.blocks[0], decoder.embed(TOKENS, IDS, False, decoder.reference)
    for silenced in (block.attention.out, block.mlp.down):
        with torch.no_grad():
            kept = silenced.weight.clone()
            silenced.weight.zero_()
            whole, dropped = ((block.train(mode)(x, context)[0] - x)[:, :22] for mode in (False, True))
            silenced.weight.copy_(kept)
        assert 0.45 < (dropped == 0).float().mean() < 0.55
        torch.testing.assert_close(dropped, 2 * whole * (dropped != 0))


def test_with_init_by_name_variants_start_with_the_same_shared_weights():
    def weights(seed, **settings):
        torch.manual_seed(seed)
        return Decoder(DecoderConfig(100, 2, 16, 2, tie_embeddings=False, init_by_name=True, **settings)).state_dict()

    baseline, variant, other_seed = weights(0), weights(0, mixer=["delta", "attention"]), weights(1)
    for name in ("embedding.weight", "blocks.0.mlp.down.weight", "blocks.1.attention.qkv.weight", "head.weight"):
        assert torch.equal(baseline[name], variant[name]) and not torch.equal(baseline[name], other_seed[name])
    assert not torch.equal(baseline["blocks.0.mlp.down.weight"], baseline["blocks.1.mlp.down.weight"])
