"""The estimate of GPU memory, without a GPU.

tests/runs/test_estimates.py measures peaks on one, and tests/runs/test_sharding.py measures state and traffic.
"""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_module, min_cut_rematerialization_partition, nop
from torch import nn
from torch._inductor.decomposition import select_decomp_table

from capstan.config import RECIPE, compose, resolve
from model import Decoder, DecoderConfig
from model.checks.activations import measure_layer
from model.checks.footprint import Extras, bytes_sent, gpu_memory, state_memory
from model.optim import DecoderOptimizer, OptimConfig

CPU = torch.device("cpu")

# Runs too large for a test, with their `perf/peak_memory_mib` on an H200:
# overrides, sequences of 2,048, further arguments.
MEASURED = [
    ("experiment=small", 16, {}, 8.8),
    ("experiment=small", 32, {}, 15.3),
    ("experiment=small model.fp8=true", 16, {}, 9.7),
    ("experiment=sdpa model.attention.backend=reference", 4, {}, 13.3),
    ("experiment=sdpa model.attention.sdpa_backends=[math]", 4, {}, 8.8),
    ("experiment=medium", 16, {}, 22.7),
    ("experiment=large", 8, {}, 26.7),
    ("experiment=large", 8, {"micro_batches": 2, "sharded": True}, 30.8),
    ("experiment=xl", 4, {"micro_batches": 2, "sharded": True}, 66.2),
]


def decoder_of(overrides):
    model = resolve(compose(overrides.split()))["model"]
    with torch.device("meta"):
        return Decoder(DecoderConfig.from_dict(model | {"vocab_size": 50257}))


@pytest.mark.parametrize("overrides, sequences, arguments, gib", MEASURED)
def test_the_formula_gives_the_measured_memory(overrides, sequences, arguments, gib):
    assert gpu_memory(decoder_of(overrides), sequences * 2048, **arguments) / 2**30 == pytest.approx(gib, rel=0.05)


class Gated(nn.Module):
    def __init__(self, width, hidden=4096):
        super().__init__()
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, context=None):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(torch.tanh(gate) * F.silu(gate) * torch.tanh(up))


def test_a_compiled_layer_is_measured_as_the_compiler_splits_it():
    saved = []

    def note_saved(graph, inputs):
        _, *nodes = graph.graph.output_node().args[0]
        saved.extend(node.meta["val"].nbytes for node in nodes if 512 in node.meta["val"].shape)
        return nop(graph, inputs)

    compilers = {"fw_compiler": note_saved, "bw_compiler": nop, "decompositions": select_decomp_table()}
    split = aot_module(Gated(64, 256 + 128), partition_fn=min_cut_rematerialization_partition, **compilers)
    split(torch.zeros(1, 512, 64, requires_grad=True))

    def kept(compiled):
        return measure_layer(lambda: Gated(64, 256 + 128), 64, 512, CPU, torch.float32, compiled).total(512)

    assert kept(compiled=True) == pytest.approx(sum(saved), rel=0.1)
    assert kept(compiled=False) > 1.5 * sum(saved)


def test_the_estimate_follows_a_layer_that_it_does_not_know():
    def memory(hidden):
        decoder = decoder_of(f"experiment=small model.mlp.layer={{_target_:{__name__}.Gated,hidden:{hidden}}}")
        return gpu_memory(decoder, 32768, micro_batches=2) - state_memory(decoder)

    gate_up_and_product = 12 * 2 * 3 * 1024 * (32768 + 768)  # in each layer, in bf16: activations and cast weights
    assert memory(2048) - memory(1024) == pytest.approx(gate_up_and_product, rel=0.01)


def test_the_loss_s_own_settings_count():
    decoder = decoder_of("experiment=small")

    def gib(**settings):
        return gpu_memory(decoder, 32768, extras=Extras(**settings)) / 2**30

    assert gib(chunk_rows=32768) - gib() == pytest.approx(2.7, abs=0.05)
    assert gib(chunk_rows=32768, sampled_softmax=4096) < gib() < gib(teacher=2**30) - 1


@pytest.mark.parametrize("overrides", ["model.lora.rank=2", "model.mlp.layer=experts"])
def test_the_state_is_what_a_step_leaves(overrides):
    model = resolve(compose(["experiment=smoke", overrides]))["model"]
    decoder = Decoder(DecoderConfig.from_dict(model | {"vocab_size": 257}))
    optimizer = DecoderOptimizer(decoder, OptimConfig(name="muon"))
    decoder(torch.ones(1, 8, dtype=torch.long)).sum().backward()
    optimizer.step()
    state = [value for part in optimizer.parts for values in part.state.values() for value in values.values()]
    held = [*decoder.parameters(), *(weight.grad for weight in optimizer.weights), *state]
    assert state_memory(decoder, "muon") == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.01)


def test_the_table_in_the_manual_is_the_formula():
    decoder, data, lines = decoder_of("experiment=xl"), compose(["experiment=xl"]).data, []
    for strategy, sharded in (("fsdp2", True), ("ddp", False)):
        for ranks in (1, 8, 64):
            micro_batches = data.global_batch_size // data.batch_size // ranks
            split = {"micro_batches": micro_batches, "ranks": ranks, "sharded": sharded}
            state = state_memory(decoder, ranks=ranks, sharded=sharded) / 2**30
            peak = gpu_memory(decoder, data.batch_size * data.seq_len, **split) / 2**30
            sent = bytes_sent(decoder, **split) / 2**30
            lines.append(f"| `{strategy}` | {ranks} | {micro_batches} | {state:.1f} | {peak:.1f} | {sent:.0f} |")
    table = "\n".join(lines)
    assert table in (RECIPE / "docs/scaling.md").read_text(), table
