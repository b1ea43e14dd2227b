"""The three forms of a mask (pairs, runs of keys, Flex's blocks) say what the definition says."""

import random as randomness

import pytest
import torch

from model.attention.backends.flex import block_mask
from model.attention.mask import Mask, last_queries
from tests.model.cases import CPU, layout


def draw(seed):
    random = randomness.Random(seed)
    keys = random.randint(1, 40)
    queries = random.choice([keys, random.randint(1, keys)])
    key_offset = random.choice([0, 0, 13])
    query_offset = random.choice([None, key_offset + random.randint(0, keys - queries)])
    sizes = [random.choice([None, 1, 5, 16]) for _ in range(2)]
    return Mask(layout(random, 3, keys), True, *sizes, random.random() < 0.5, query_offset, key_offset), queries, keys


def by_definition(mask, queries, keys):
    seen = torch.zeros(3, queries, keys, dtype=torch.bool)
    for row, ids in enumerate(mask.document_ids.tolist()):
        for query in range(queries):
            i = query + (keys - queries if mask.query_offset is None else mask.query_offset - mask.key_offset)
            origin = ids.index(ids[i]) if mask.chunks_from_text_start else -mask.key_offset
            for j in range(i + 1):
                in_chunk = not mask.chunk_size or (i - origin) // mask.chunk_size == (j - origin) // mask.chunk_size
                seen[row, query, j] = ids[i] == ids[j] != 0 and in_chunk and i - j < (mask.window or keys)
    return seen


@pytest.mark.parametrize("seed", range(60))
def test_every_form_agrees_with_the_definition(seed):
    mask, queries, keys = draw(seed)
    expected = by_definition(mask, queries, keys)
    assert torch.equal(mask.visible(queries, keys, CPU)[:, 0], expected)

    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    causal, first = j <= i + mask.offset(queries, keys), mask.first_keys(queries, keys, CPU)
    assert torch.equal(causal & (j >= first[..., None]), expected)
    assert torch.equal(causal & (i <= last_queries(first, keys)[:, None]), expected)

    blocks = block_mask(mask, queries, keys, CPU, rows=3, size=4)
    inside = blocks.mask_mod(torch.arange(3)[:, None, None], 0, i, j)

    def listed(counts, lists, down, across):
        """How often each pair's block is listed."""
        times = torch.zeros_like(lists[:, 0]).scatter_add(
            2, lists[:, 0].long(), (torch.arange(lists.shape[3]) < counts[:, 0, :, None]).int()
        )
        return times[:, down // 4, across // 4]

    by_query = listed(blocks.kv_num_blocks, blocks.kv_indices, i, j) * inside
    by_query += listed(blocks.full_kv_num_blocks, blocks.full_kv_indices, i, j)
    by_key = listed(blocks.q_num_blocks, blocks.q_indices, j, i) * inside
    by_key += listed(blocks.full_q_num_blocks, blocks.full_q_indices, j, i)
    assert torch.equal(by_query, expected.int()) and torch.equal(by_key, expected.int())


def test_blocks_outside_a_document_are_skipped_and_those_inside_need_no_mask():
    blocks = block_mask(Mask(torch.tensor([[1] * 12 + [2] * 8])), 20, 20, CPU, rows=1, size=4)
    assert blocks.kv_num_blocks.flatten().tolist() == [1, 1, 1, 1, 1]
    assert blocks.full_kv_num_blocks.flatten().tolist() == [0, 1, 2, 0, 1]
