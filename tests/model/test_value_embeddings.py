"""Value embeddings and the output gate: their formulas, and what they must not mix."""

import copy

import pytest
import torch

from model import Decoder, SettingError
from model.attention.value_embedding import hash_bigrams, table_rows
from model.checks.flops import count_parameters, sequence_flops
from model.generation.generator import Sampling, generate
from model.linear import Normed
from model.optim import DecoderOptimizer, OptimConfig
from tests.model.cases import config

SWITCHES = {"value_embeddings": ["bigram", "token"], "bigram_rows": 1000, "output_gate": True}
IDS = torch.tensor([[1] * 5 + [2] * 11 + [3] * 6 + [0] * 2])
TOKENS = torch.randint(99, IDS.shape, generator=torch.Generator().manual_seed(0))


def trained(**attention):
    """Tables and gates start at 0, where a leak would not show."""
    decoder = Decoder(config(kv_heads=2, attention=SWITCHES | attention)).double().requires_grad_(False)
    for weight in decoder.parameters():
        weight.normal_(std=0.3)
    return decoder


@pytest.mark.parametrize("edited", range(22))
def test_a_token_reaches_only_the_rest_of_its_document(edited):
    decoder, tokens = trained(value_residual=True, key_shift=True), TOKENS.clone()
    tokens[0, edited] += 1
    changed = (decoder(TOKENS, IDS) != decoder(tokens, IDS)).any(-1)[0]
    assert torch.equal(changed, (IDS[0] == IDS[0, edited]) & (torch.arange(24) >= edited))


def test_a_text_is_the_same_wherever_it_is_packed():
    decoder = trained(document_mask=False)
    torch.testing.assert_close(decoder(TOKENS, IDS, alone=True)[:, 5:16], decoder(TOKENS[:, 5:16]))


def test_generation_with_a_cache_is_the_same_as_without():
    decoder, prompts = trained(), [[1, 2, 3, 4, 5], [7]]
    assert generate(decoder, prompts, 99, Sampling(12)) == generate(decoder, prompts, 99, Sampling(12), cached=False)


def test_a_bigrams_row_depends_on_both_tokens_their_order_and_the_layer():
    tokens, settings = torch.tensor([[3, 5, 3, 5, 0, 5, 5]]), config(attention=SWITCHES)
    bigrams = hash_bigrams(tokens, torch.tensor([[0, 1, 1, 1, 1, 1, 0]]).bool())
    first, third = (table_rows(settings, layer, tokens, bigrams)[0].tolist() for layer in (0, 2))
    assert first[1] == first[3] == ((36313 * 5) ^ (27191 * 4)) % 999  # checkpoints depend on it
    assert len(set(first)) == 6 and first != third


def test_the_formulas_with_the_norms_gain_folded_in_or_not():
    attention = trained().blocks[1].attention
    values, gain = torch.randn(1, 24, attention.qkv.in_features).double(), torch.rand(attention.qkv.in_features) + 0.5
    normed, tables, gate = values * gain, attention.value_embedding, attention.output_gate
    opened = 2 * torch.sigmoid(normed[..., -16:] @ tables.gate.weight.view(2, 16).T)
    added = opened[..., None] * tables.table.weight[TOKENS].view(1, 24, 2, -1)
    for x in (Normed(values, gain), Normed(normed)):
        torch.testing.assert_close(tables(x, TOKENS), added)
        torch.testing.assert_close(gate(x)[..., 0], 2 * torch.sigmoid(normed[..., :16] @ gate.weight.view(-1, 16).T))


def test_they_start_as_the_model_without_them_and_add_no_products():
    decoders = []
    for attention in ({}, SWITCHES):
        torch.manual_seed(0)
        decoders.append(Decoder(config(attention=attention)))
    assert torch.equal(*(decoder(TOKENS, IDS) for decoder in decoders))
    assert len({sequence_flops(decoder.config, 24) for decoder in decoders}) == 1
    (_, plain), (everything, without_tables) = map(count_parameters, decoders)
    width, heads = decoders[0].config.width, decoders[0].config.heads
    assert (without_tables - plain, everything - without_tables) == (4 * 16 * heads, (1000 + 2 * 128) * width)


@pytest.mark.parametrize(("vectors", "gate_rate"), [({}, 0.001), ({"vector_lr_factor": 4}, 0.004)])
def test_tables_and_gates_train_with_adamw_at_their_own_rates(vectors, gate_rate):
    decoder = trained().requires_grad_()
    before = copy.deepcopy(decoder.state_dict())
    settings = {"embedding_lr": 0.02, "value_embedding_lr": 0.3, "embedding_weight_decay": 0.0, "weight_decay": 0.5}
    optimizer = DecoderOptimizer(decoder, OptimConfig("muon", lr=0.001, split_matrices=True, **settings, **vectors))
    decoder(TOKENS, IDS).square().sum().backward()
    optimizer.step()
    moved = {name: (weight - before[name]).abs().max().item() for name, weight in decoder.state_dict().items()}
    names = "embedding", "blocks.0.attention.value_embedding.table", "blocks.0.attention.output_gate"
    assert [moved[f"{name}.weight"] for name in names] == pytest.approx([0.02, 0.3, gate_rate], rel=1e-3)
    parts = {group["parts"]: len(group["params"]) for group in optimizer.parts[0].param_groups}
    assert parts == {1: 4, 2: 2, 4: 2}  # out and down; gate and up; q in two, k and v


@pytest.mark.parametrize("value", ["trigram", True, [], ["token", 2]], ids=str)
def test_an_unknown_kind_of_table_is_refused(value):
    with pytest.raises(SettingError, match="token or bigram"):
        config(attention={"value_embeddings": value})
