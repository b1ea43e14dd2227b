"""Properties of the row order: every target once an epoch, none across a document, whatever splits the batch."""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from data import DataError, pack_sequences
from data.batches import ScoringBatches, TrainingSteps
from data.order.packing import PACKERS, BestFit, Concat, best_fit_decreasing
from data.order.rows import Mixture, SourceRows, shuffler
from data.store.tokens import Documents

EOT = 0  # also what pads the inputs, so padding cannot be told by its id
sizes = st.lists(st.integers(1, 40), min_size=1, max_size=25)
packings = st.sampled_from(list(PACKERS))


def numbered(sizes):
    """Documents in which token p of document d is 100 * d + p, both counted from 1."""
    tokens = [token for d, size in enumerate(sizes, 1) for token in [*range(100 * d + 1, 100 * d + size + 1), EOT]]
    store = SimpleNamespace(tokens=np.array(tokens), manifest=SimpleNamespace(end_of_text=EOT))
    lengths = np.array(sizes) + 1
    return Documents(store, np.cumsum(lengths) - lengths, lengths)


def all_pairs(sizes):
    chains = [[EOT, *range(100 * d + 1, 100 * d + size + 1), EOT] for d, size in enumerate(sizes, 1)]
    return Counter(pair for chain in chains for pair in pairwise(chain))


def segments(batch):
    """For each row that is not empty, its segments as lists of (input, target). Checks the ids on the way."""
    rows = []
    tensors = (batch[name].flatten(0, -2).tolist() for name in ("inputs", "targets", "document_ids"))
    for inputs, targets, ids in zip(*tensors, strict=True):
        used = [i for i in ids if i]
        assert ids == sorted(used) + [0] * (len(ids) - len(used))
        assert [target == -100 for target in targets] == [i == 0 for i in ids]
        row = [[(x, y) for x, y, i in zip(inputs, targets, ids, strict=True) if i == n + 1] for n in range(max(ids))]
        assert all(len({max(pair) // 100 for pair in segment}) == 1 for segment in row)
        rows += [row] if row else []
    return rows


@settings(max_examples=120)
@given(sizes, packings, st.integers(1, 24), st.integers(1, 7), st.integers(1, 4), st.integers(1, 4), st.integers())
def test_every_target_once_an_epoch_across_ranks(sizes, packing, seq_len, step_rows, batch_size, ranks, seed):
    source = SourceRows(numbered(sizes), packing, seq_len, (seed,))
    epoch = source.first_epoch_rows
    assume(0 < epoch < 60)
    loaders = [TrainingSteps([source], Mixture([1]), seq_len, step_rows, batch_size, r, ranks) for r in range(ranks)]
    rows = []
    for step in range(-(-2 * epoch // step_rows)):
        batches = [loader[step] for loader in loaders]
        assert len({batch["inputs"].shape for batch in batches}) == 1
        assert batches[0]["inputs"].shape[1] <= batch_size
        assert {batch["target_count"] for batch in batches} == {sum(int((b["targets"] >= 0).sum()) for b in batches)}
        by_rank = [segments(batch) for batch in batches]
        assert sum(map(len, by_rank)) == step_rows
        rows += [by_rank[n % ranks][n // ranks] for n in range(step_rows)]

    expected = all_pairs(sizes)
    remainder = expected.total() % seq_len if packing == "concat" else 0
    for first in (0, epoch):
        seen = Counter(pair for row in rows[first : first + epoch] for segment in row for pair in segment)
        assert not seen - expected
        assert (expected - seen).total() == remainder
    pieces = Counter(max(segment[0]) // 100 for row in rows[:epoch] for segment in row)
    if packing == "best_fit":
        assert [pieces[d] for d in range(1, len(sizes) + 1)] == [-(-(size + 1) // seq_len) for size in sizes]
    if not remainder:
        assert source.cut_documents() == sum(count > 1 for count in pieces.values())
    assert source.padding() == epoch * seq_len - (expected.total() - remainder)

    # Row N alone, from a fresh object and out of order, is the same row.
    alone = TrainingSteps([SourceRows(numbered(sizes), packing, seq_len, (seed,))], Mixture([1]), seq_len, 1, 1)
    assert [segments(alone[n])[0] for n in (2 * epoch - 1, 0)] == [rows[2 * epoch - 1], rows[0]]


@pytest.mark.parametrize("packing", PACKERS)
def test_epochs_and_seeds_reshuffle_and_long_documents_are_spread(packing):
    documents = numbered([79] * 50)
    one, other = (SourceRows(documents, packing, 8, (seed,)) for seed in (1, 2))
    first, second, reseeded = ([rows[at + n][1] for n in range(500)] for rows, at in ((one, 0), (one, 500), (other, 0)))
    assert first != second
    assert first != reseeded
    assert sum(first[n][0][0] == first[n + 1][0][0] for n in range(499)) < 30  # in order it would be 450


def test_the_order_is_the_same_in_every_release():
    """A resumed run finds its place by row number, so a change here changes its data."""
    rows = [SourceRows(numbered([3, 9, 5, 2, 6]), packing, 8, (0, 0)) for packing in ("concat", "best_fit")]
    assert [[source[n][1] for n in (1, 5)] for source in rows] == [
        [[(3, 1, 2), (2, 0, 6)], [(0, 0, 4), (1, 0, 4)]],
        [[(4, 0, 7)], [(4, 0, 7)]],
    ]


@given(st.lists(st.integers(1, 19), max_size=60))
def test_the_batched_plan_is_best_fit_decreasing(items):
    items, spaces = sorted(items, reverse=True), []
    for item in items:
        fitting = [space for space in spaces if space >= item]
        if fitting:
            spaces.remove(min(fitting))
        spaces.append(min(fitting, default=20) - item)
    rows = best_fit_decreasing(np.bincount(np.array(items, int)), 20)
    assert sorted(20 - np.bincount(rows, weights=items)) == sorted(spaces)


def test_best_fit_pads_little_and_cuts_less_than_concat():
    lengths = np.random.default_rng(0).lognormal(6.2, 1.1, 20_000).astype(np.int64) + 2
    best, concat = BestFit(lengths, 2048), Concat(lengths, 2048)
    assert best.padding / (best.rows * 2048) < 0.01
    assert best.cut_documents(shuffler(0)) < concat.cut_documents(shuffler(0)) / 2


@settings(max_examples=20)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(0, 200_000))
def test_a_mixture_keeps_its_weights_and_takes_each_sources_rows_in_turn(weights, start):
    mixture = Mixture(weights)
    taken = mixture.rows_taken(start)
    for row in range(start, start + 300):
        source, turn = mixture[row]
        assert turn == taken[source]
        taken[source] += 1
    expected = np.array(weights) / sum(weights) * (start + 300)
    assert np.abs(taken - expected).max() <= len(weights) + 1e-4 * start


@settings(max_examples=60)
@given(sizes, st.integers(0, 25), st.integers(1, 24), st.integers(1, 5), st.integers(1, 4))
def test_validation_scores_each_window_once(sizes, boundary, seq_len, rows, ranks):
    documents = numbered(sizes)
    loaders = [
        ScoringBatches([documents[:boundary], documents[boundary:]], seq_len, rows, r, ranks) for r in range(ranks)
    ]
    assert len({len(loader) for loader in loaders}) == 1
    windows = []
    for batch in (batch for loader in loaders for batch in loader):
        assert batch["inputs"].shape == (rows, seq_len)
        for row, source in zip(segments(batch), batch["source"].tolist(), strict=False):
            assert {max(window[0]) // 100 > boundary for window in row} == {bool(source)}
            windows += row
    assert Counter(pair for window in windows for pair in window) == all_pairs(sizes)
    assert all(window[0][0] % 100 % seq_len == 0 for window in windows)
    assert all(len(window) == seq_len or window[-1][1] == EOT for window in windows)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_first_validation_batches_give_each_source_its_share(ranks):
    documents = numbered([7] * 120)
    loaders = [ScoringBatches([documents[:90], documents[90:]], 8, 4, rank, ranks) for rank in range(ranks)]
    for limit in (1, 2, 5):
        sources = torch.cat([loader[number]["source"] for loader in loaders for number in range(limit)])
        assert sources.float().mean() == 0.25


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), max_size=12))
def test_packed_sequences_are_where_they_are_said_to_be(sequences):
    batch, places = pack_sequences([(inputs, [token + 1 for token in inputs]) for inputs in sequences], 8)
    assert int((batch["targets"] >= 0).sum()) == sum(map(len, sequences))
    for inputs, (row, at) in zip(sequences, places, strict=True):
        own = batch["document_ids"][row] == batch["document_ids"][row, at]
        assert int(own.nonzero()[0]) == at
        assert batch["inputs"][row][own].tolist() == inputs
        assert torch.equal(batch["targets"][row][own], batch["inputs"][row][own] + 1)


def test_a_sequence_longer_than_a_row_is_refused():
    with pytest.raises(DataError, match="from 1 to 2"):
        pack_sequences([([1, 2, 3], [2, 3, 4])], 2)
