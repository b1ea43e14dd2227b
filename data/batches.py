"""Rows as tensors: the batches of a training step, of validation and of evaluation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from data.cache import cache_folder
from data.corpus import READ_KEYS
from data.errors import DataError, check_count
from data.order.packing import BestFit, Layout
from data.order.rows import Mixture, Row, SourceRows, shuffler
from data.read.hub import open_source
from data.read.records import ReadSettings
from data.store.build import prepare_store
from data.store.tokens import IGNORE_INDEX, Documents
from data.tokenizer.encoding import Tokenizer

Batch = dict[str, Any]


def _empty(rows: int, seq_len: int) -> dict[str, np.ndarray]:
    fills = {"inputs": 0, "targets": IGNORE_INDEX, "document_ids": 0}
    return {name: np.full((rows, seq_len), fill, np.int64) for name, fill in fills.items()}


def _assemble(rows: Sequence[Row], count: int, seq_len: int) -> Batch:
    """Tensors [count, seq_len] that hold `rows`, then rows of padding."""
    arrays = _empty(count, seq_len)
    for (documents, pieces), inputs, targets, ids in zip(rows, *arrays.values(), strict=False):
        end = 0
        for number, (document, begin, length) in enumerate(pieces, 1):
            at, end = end, end + length
            documents.fill(document, begin, inputs[at:end], targets[at:end])
            ids[at:end] = number
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def split_step(global_batch_size: int, batch_size: int, world_size: int) -> tuple[int, int]:
    """(micro-batches, rows in each) on every rank: as few as `batch_size` allows, and as even as can be."""
    per_rank = -(-global_batch_size // world_size)
    micro_batches = -(-per_rank // batch_size)
    return micro_batches, -(-per_rank // micro_batches)


class TrainingSteps(Dataset[Batch]):
    """Item N is this rank's part of rows [N * global_batch_size, (N + 1) * global_batch_size)."""

    def __init__(
        self,
        sources: Sequence[SourceRows],
        mixture: Mixture,
        seq_len: int,
        global_batch_size: int,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.sources, self.mixture, self.seq_len, self.global_batch_size = sources, mixture, seq_len, global_batch_size
        self.rank, self.world_size = rank, world_size
        self.micro_batches, self.rows = split_step(global_batch_size, batch_size, world_size)

    def __getitem__(self, step: int) -> Batch:
        places = [self.mixture[step * self.global_batch_size + offset] for offset in range(self.global_batch_size)]
        rows = [self.sources[source][row] for source, row in places]
        flat = _assemble(rows[self.rank :: self.world_size], self.micro_batches * self.rows, self.seq_len)
        batch: Batch = {name: tensor.view(self.micro_batches, self.rows, -1) for name, tensor in flat.items()}
        return batch | {"target_count": sum(each.count_targets(*piece) for each, pieces in rows for piece in pieces)}


class ScoringBatches(Dataset[Batch]):
    """Every target of every document once, in windows of `seq_len` from the document's start.

    Windows share rows, each under its own document id. `source` says which of `sets` a row is from.
    Every rank has the same number of batches, and every batch `rows` rows.
    """

    def __init__(self, sets: Sequence[Documents], seq_len: int, rows: int, rank: int = 0, world_size: int = 1) -> None:
        self.sets, self.seq_len, self.rows, self.rank, self.world_size = sets, seq_len, rows, rank, world_size
        packers = [BestFit(documents.lengths, seq_len) for documents in sets]  # it cuts at exactly those windows
        self.layouts: list[Layout] = [packer.layout(shuffler(0)) for packer in packers]
        self.starts = np.cumsum([0] + [packer.rows for packer in packers])
        # Each set's rows are spread evenly over the batches, so that the first few batches give each set its share.
        times = [(np.arange(packer.rows) + 0.5) / packer.rows for packer in packers]
        self.order = np.argsort(np.concatenate([[], *times]), kind="stable")

    def __len__(self) -> int:
        return -(-len(self.order) // (self.rows * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Batch:
        first = (number * self.world_size + self.rank) * self.rows
        source = torch.zeros(self.rows, dtype=torch.int64)
        rows = []
        for place, row in enumerate(self.order[first : first + self.rows].tolist()):
            which = int(self.starts.searchsorted(row, side="right")) - 1
            source[place] = which
            rows.append((self.sets[which], self.layouts[which](row - int(self.starts[which]))))
        return _assemble(rows, self.rows, self.seq_len) | {"source": source}


def evaluation_batches(
    path: str | None,
    tokenizer: Tokenizer,
    seq_len: int,
    rows: int,
    cache_dir: str | Path | None = None,
    **settings: Any,
) -> tuple[ScoringBatches, int]:
    """Batches over all of `path`, scored as in validation, and its UTF-8 bytes.

    `settings` may be a run's whole data config: those of `ReadSettings` apply.
    """
    check_count("seq_len", seq_len)
    check_count("batch_size", rows)
    reading: dict[str, Any] = {"split": None} | {key: settings[key] for key in READ_KEYS if key in settings}
    source = open_source(path, ReadSettings(**reading), cache_dir=cache_folder(cache_dir))
    store = prepare_store(source, tokenizer, cache_folder(cache_dir))
    return ScoringBatches([store.documents()], seq_len, rows), store.manifest.bytes


def pack_sequences(
    sequences: Sequence[tuple[Sequence[int], Sequence[int]]], seq_len: int
) -> tuple[Batch, list[tuple[int, int]]]:
    """Pack (inputs, targets) pairs of 1 to `seq_len` tokens into tensors [rows, seq_len], each as its own document.

    Also returns the (row, first column) of each pair.
    """
    lengths = np.array([len(inputs) for inputs, _ in sequences], np.int64)
    if not all(0 < len(inputs) == len(targets) <= seq_len for inputs, targets in sequences):
        raise DataError(f"Each sequence needs as many targets as inputs, from 1 to {seq_len}.")
    packer = BestFit(lengths, seq_len)
    layout, arrays = packer.layout(shuffler(0)), _empty(packer.rows, seq_len)
    places = [(0, 0)] * len(sequences)
    for row in range(packer.rows):
        at = 0
        for number, (which, _, length) in enumerate(layout(row), 1):
            for array, values in zip(arrays.values(), (*sequences[which], number), strict=True):
                array[row, at : at + length] = values
            places[which], at = (row, at), at + length
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, places
