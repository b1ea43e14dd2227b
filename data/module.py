"""The LightningDataModule: one batch per optimizer step, and validation that scores every target once."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from data.batches import Batch, ScoringBatches, TrainingSteps, split_step
from data.build import key_of, skipped_note
from data.corpus import Corpus
from data.errors import DataError, check_count
from data.loader import step_loader
from data.rows import SourceRows
from data.store import Documents
from data.tokenizer import Tokenizer


class TextDataModule(LightningDataModule):
    """Takes the keys of configs/data/default.yaml, and `seed`, `cache_dir` and `total_tokens`.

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
        if not (corpus.valid_fraction or corpus.shared_valid or any(part.valid_source for part in corpus.parts)):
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
                    f"training tokens, where a step takes {max(1, rows)} rows of {self.seq_len}.\n"
                    "Add text, or lower data.seq_len or data.global_batch_size."
                )
        self.sources = sources

    def setup(self, stage: str) -> None:
        self.prepare()

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def valid_bytes(self) -> dict[str, int]:
        """The UTF-8 bytes of each validation set, in the order that a batch's `source` counts."""
        return {name: held.bytes for name, held in self.validation.items()}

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
        }

    def valid_identity(self) -> str:
        """Equal for two runs whose validation losses are over the same tokens in the same windows."""
        return key_of([self.seq_len, [held.digest() for held in self.validation.values()]])[:16]

    def describe(self, steps: int) -> dict[str, str]:
        """Lines for the opening summary of a run of `steps` steps."""
        lines = {"tokenizer": f"{self.corpus.tokenizer_name}, {self.tokenizer.vocab_size:,} tokens"}
        taken = self.mixture.rows_taken(steps * self.global_batch_size)
        for part, source, rows in zip(self.corpus.parts, self.sources, taken, strict=True):
            suffix = f" ({part.name})" if len(self.sources) > 1 else ""
            documents, manifest = source.documents, source.documents.store.manifest
            lines["data" + suffix] = f"{part.source.label}: {_counts(documents)}{skipped_note(manifest)}"
            lines["packing" + suffix] = (
                f"{self.corpus.packing}, {source.padding() / (source.first_epoch_rows * self.seq_len):.2%} padding, "
                f"{source.cut_documents() / len(documents):.1%} of documents cut"
            )
            lines["epochs" + suffix] = f"{rows / source.first_epoch_rows:.2f}" + (
                "" if manifest.finished else " of the part that was streamed"
            )
        for name, held in self.validation.items():
            suffix = f" ({name})" if len(self.validation) > 1 else ""
            lines["validation" + suffix] = f"{_counts(held.documents)} ({held.origin})"
        return lines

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


def _counts(documents: Documents) -> str:
    return f"{len(documents):,} documents, {documents.lengths.sum() - len(documents):,} tokens"
