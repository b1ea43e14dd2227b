"""Measure how much a run that began from a trained model has forgotten."""

import json
import lzma
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule

from capstan.refusal import say
from capstan.run.base import RunCallback
from capstan.run.side_jobs import side_job
from capstan.run.trainer import RunTrainer
from data import Tokenizer
from data.read.sources import BUILT_IN
from model.decoder import plain_decoder

METRIC = "val/forgetting"
PASSAGES, TOKENS = 8, 128  # few will do, since both losses are on the same tokens
LARGE = 0.2  # nats per token. docs/finetune.md has what a model has lost by then


@side_job("measuring what is forgotten")
class Forgetting(RunCallback):
    """At each validation, logs how far the loss on fixed passages of the built-in corpus has risen since step 0.

    It does so in a run with `init_from`. Rank 0 scores a plain copy of the decoder on the same weights, in fp32.
    """

    def __init__(self) -> None:
        self.first_loss: float | None = None
        self._passages: list[list[int]] = []

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.folder.base and trainer.global_step == 0:
            self.first_loss = self._loss(trainer)

    def on_before_row(self, trainer: RunTrainer) -> None:
        if trainer.folder.base and trainer.validated:
            loss = self._loss(trainer)
            if loss is not None and self.first_loss is not None:
                trainer.collect({METRIC: loss - self.first_loss})

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        rise = trainer.folder.latest.get(METRIC, 0.0)
        if exit_code == 0 and rise > LARGE:
            say(
                f"Warning: the model has forgotten much. Its loss on general English rose by {rise:.2f} nats a token.\n"
                "To keep more, lower optim.lr, train for fewer epochs, or mix general text into data.path."
            )

    @torch.no_grad()
    def _loss(self, trainer: RunTrainer) -> float | None:
        """Every rank must call it, and rank 0 gets the loss."""
        trained = trainer.validated_decoder()
        if not trainer.is_global_zero:
            return None
        decoder = plain_decoder(trained.config, trained.state_dict())
        self._passages = self._passages or _passages(trainer.datamodule.tokenizer)
        losses = []
        for passage in self._passages:
            tokens = torch.tensor(passage, device=decoder.head_weight.device)
            logits = decoder.logits(decoder(tokens[None, :-1], alone=True))[0]
            losses.append(F.cross_entropy(logits, tokens[1:], reduction="none"))
        return torch.cat(losses).mean().item()

    def state_dict(self) -> dict[str, Any]:
        return {} if self.first_loss is None else {"first_loss": self.first_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first_loss = state_dict["first_loss"]


def _passages(tokenizer: Tokenizer) -> list[list[int]]:
    """The beginnings of documents from all over the corpus."""
    with lzma.open(BUILT_IN, "rt", encoding="utf-8") as file:
        lines = file.readlines()
    texts = [json.loads(lines[number * len(lines) // PASSAGES])["text"] for number in range(PASSAGES)]
    return [[tokenizer.end_of_text, *tokenizer.encode(text)[:TOKENS]] for text in texts]
