"""The LightningDataModule: one batch per optimizer step, and validation that scores every target once."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from data.batches import Batch, ScoringBatches, TrainingSteps, split_step
from data.corpus import Corpus, valid_identity
from data.errors import DataError, check_count, require
from data.loader import step_loader
from data.order.rows import SourceRows
from data.store.tokens import Conversations
from data.summary import describe_run
from data.tokenizer.encoding import Tokenizer
from model.settings import Positive


class TextDataModule(LightningDataModule):
    """Takes the keys of configs/data/default.yaml, and `seed`, `cache_dir`, `total_tokens` and `resumed`.

    `total_tokens` is the run's length, which bounds how far a Hub dataset is streamed.
    The constructor checks the settings. `prepare` does the work.
    """

    def __init__(self, global_batch_size: int = 8, batch_size: int = 8, num_workers: int = 0, **settings: Any) -> None:
        super().__init__()
        check_count("global_batch_size", global_batch_size)
        check_count("batch_size", batch_size)
        check_count("num_workers", num_workers, least=0)
        self.global_batch_size, self.batch_size, self.num_workers = global_batch_size, batch_size, num_workers
        self.corpus = corpus = Corpus(**settings)
        if not (corpus.given or corpus.holding):
            raise DataError("A run needs validation text. Set data.valid_fraction above 0, or data.valid_path.")
        self.seq_len = corpus.seq_len
        self.sources: list[SourceRows] = []

    def prepare(self) -> None:
        """Build or open the stores, and plan the rows. Any number of processes may call it, any number of times."""
        if self.sources:
            return
        sources, self.mixture, self.validation = self.corpus.splits()
        wanted = self.mixture.rows_taken(self.global_batch_size)
        for part, source, rows in zip(self.corpus.parts, sources, wanted, strict=True):
            if source.first_epoch_rows < max(1, rows):
                raise DataError(
                    f"{part.source.label} has too little text for one batch: {source.documents.lengths.sum():,} "
                    f"training tokens, where a step takes {max(1, rows)} sequences of {self.seq_len}.\n"
                    "Add text, or lower data.seq_len or data.global_batch_size."
                )
        self.sources, self.loses_text = sources, self.corpus.loses_text

    def steps_for(self, epochs: float) -> int:
        """The whole steps in that many passes over the training data. A mixture's sources count together."""
        require("epochs", epochs, Positive)
        self.prepare()
        return max(1, int(epochs * sum(source.first_epoch_rows for source in self.sources) / self.global_batch_size))

    def setup(self, stage: str) -> None:
        self.prepare()

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def valid_bytes(self) -> dict[str, int]:
        """Each validation set's UTF-8 bytes, in the order of a batch's `source`. 0 if the tokenizer loses some."""
        return {name: 0 if self.loses_text else held.bytes for name, held in self.validation.items()}

    def valid_prompts(self, count: int) -> list[list[int]]:
        """The ids before the first answer, for up to `count` validation conversations."""
        prompts: list[list[int]] = []
        for held in self.validation.values():
            if isinstance(held.documents, Conversations):
                prompts += map(held.documents.prompt, range(min(count, len(held.documents))))
        return prompts[:count]

    def identity(self) -> dict[str, Any]:
        """Whatever decides the order of training tokens. Paths, batch sizes, workers and ranks do not."""
        corpus = self.corpus
        holds_out = [not (part.valid_source or corpus.shared_valid) for part in corpus.parts]
        return {
            "tokens": [corpus.content(number, rows.documents.store) for number, rows in enumerate(self.sources)],
            "tokenizer": {"vocab_size": self.tokenizer.vocab_size, "end_of_text": self.tokenizer.end_of_text},
            "weights": (self.mixture.counts / self.mixture.counts.sum()).tolist(),
            "valid_fraction": [corpus.valid_fraction if held else 0 for held in holds_out],
            "packing": corpus.packing,
            "seq_len": self.seq_len,
            "global_batch_size": self.global_batch_size,
            "seed": corpus.seed,
        } | ({"rules": corpus.rules} if corpus.rules > 1 else {})

    def valid_identity(self) -> str:
        return valid_identity(self.validation, self.seq_len)

    def valid_batch_size(self) -> int:
        """The sequences that all ranks together score in one batch."""
        world_size = self._place()[1]
        return world_size * split_step(self.global_batch_size, self.batch_size, world_size)[1]

    def describe(self, steps: int, regularised: bool = False) -> dict[str, str]:
        """Lines for the opening summary of a run of `steps` steps. A `regularised` one may repeat its text."""
        return describe_run(self.corpus, steps * self.global_batch_size, regularised)

    def _place(self) -> tuple[int, int, bool]:
        """The rank, the number of ranks, and whether batches go to a GPU."""
        if self.trainer is None:
            return 0, 1, False
        return self.trainer.global_rank, self.trainer.world_size, self.trainer.strategy.root_device.type == "cuda"

    def train_dataloader(self) -> DataLoader[Batch]:
        rank, world_size, on_gpu = self._place()
        steps = TrainingSteps(
            self.sources, self.mixture, self.seq_len, self.global_batch_size, self.batch_size, rank, world_size
        )
        return step_loader(steps, lambda: self.trainer.global_step if self.trainer else 0, self.num_workers, on_gpu)

    def val_dataloader(self) -> DataLoader[Batch]:
        rank, world_size, on_gpu = self._place()
        _, rows = split_step(self.global_batch_size, self.batch_size, world_size)  # one shape, so one compile
        sets = [held.documents for held in self.validation.values()]
        batches = ScoringBatches(sets, self.seq_len, rows, rank, world_size)
        return DataLoader(batches, batch_size=None, pin_memory=on_gpu, generator=torch.Generator())
