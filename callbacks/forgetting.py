"""Measure how much a run that began from a trained model has forgotten."""

import json
import lzma
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule

from capstan.refusal import say
from capstan.run.base import RunCallback
from capstan.run.side_jobs import side_job
from capstan.run.trainer import RunTrainer
from data import Tokenizer
from data.chat.template import Chat
from data.read.sources import BUILT_IN
from model.decoder import Decoder, plain_decoder
from model.generation.generator import Generator, Sampling

FORGETTING, ANSWERS_LOST = "val/forgetting", "val/answers_lost"
LARGE = {FORGETTING: 0.2, ANSWERS_LOST: 0.3}
PASSAGES, TOKENS = 8, 128  # few will do, since both losses are on the same tokens
ANSWER_TOKENS = 32
FEWEST_KNOWN = 5  # questions. A model that answers fewer has no knowledge to measure
# Each question, and what a right answer holds.
QUIZ = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "What is the capital of Germany?": "Berlin",
    "What is the capital of Spain?": "Madrid",
    "What is the capital of Russia?": "Moscow",
    "Who wrote Hamlet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Vinci",
    "Who developed the theory of relativity?": "Einstein",
    "Who was the first president of the United States?": "Washington",
    "What is the largest planet?": "Jupiter",
    "Which planet is called the Red Planet?": "Mars",
    "What is the largest ocean?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "Which language is spoken in Brazil?": "Portuguese",
    "In which country are the pyramids of Giza?": "Egypt",
    "What is the chemical formula of water?": "H2O",
    "In which year did World War II end?": "1945",
    "Which organ pumps blood?": "heart",
    "Write a Python function that adds two numbers.": "def ",
}


@side_job("measuring what is forgotten")
class Forgetting(RunCallback):
    """In a run with `init_from`, compares the model with what it was at step 0.

    val/forgetting    at each validation: the rise of the loss on fixed passages of the built-in corpus
    val/answers_lost  at the last step, with conversations: of the questions that it got right, the share now wrong

    A chat model can stop answering while its loss on prose stays as it was, so it takes both. Rank 0 runs a plain copy
    of the decoder on the same weights, in fp32.
    """

    def __init__(self) -> None:
        self.first_loss: float | None = None
        self.known: list[str] = []

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.folder.base or trainer.global_step:
            return
        decoder = _plain_copy(trainer)
        if decoder is not None:
            data = trainer.datamodule
            self.first_loss = _loss_on_prose(decoder, data.tokenizer)
            if any(rows.documents.store.conversations for rows in data.sources):
                self.known = _answered(decoder, data.tokenizer, list(QUIZ))

    def on_before_row(self, trainer: RunTrainer) -> None:
        if not (trainer.folder.base and (trainer.validated or trainer.at_last_step)):
            return
        trainer.paused = True
        decoder = _plain_copy(trainer)
        if decoder is None or self.first_loss is None:
            return
        tokenizer = trainer.datamodule.tokenizer
        trainer.collect({FORGETTING: _loss_on_prose(decoder, tokenizer) - self.first_loss})
        if trainer.at_last_step and len(self.known) >= FEWEST_KNOWN:
            trainer.collect({ANSWERS_LOST: 1 - len(_answered(decoder, tokenizer, self.known)) / len(self.known)})

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        rise = trainer.folder.latest.get(FORGETTING, 0.0)
        lost = trainer.folder.latest.get(ANSWERS_LOST, 0.0)
        signs = []
        if rise > LARGE[FORGETTING]:
            signs.append(f"its loss on general English rose by {rise:.2f} nats a token")
        if lost > LARGE[ANSWERS_LOST]:
            signs.append(f"it fails {lost:.0%} of the {len(self.known)} simple questions that it could answer before")
        if exit_code == 0 and signs:
            say(
                f"Warning: the model has forgotten much: {', and '.join(signs)}.\n"
                "To keep more, lower optim.lr, train for fewer epochs, or mix general data into data.path."
            )

    def state_dict(self) -> dict[str, Any]:
        return {} if self.first_loss is None else {"first_loss": self.first_loss, "known": self.known}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first_loss = state_dict["first_loss"]
        self.known = state_dict["known"]


def _plain_copy(trainer: RunTrainer) -> Decoder | None:
    """Every rank must call it, and rank 0 gets the copy."""
    decoder = trainer.validated_decoder()
    if not trainer.is_global_zero:
        return None
    weights = {name: t.cpu() if t.is_mps else t for name, t in decoder.state_dict().items()}  # checks need fp64
    return plain_decoder(decoder.config, weights)


@torch.no_grad()
def _loss_on_prose(decoder: Decoder, tokenizer: Tokenizer) -> float:
    losses = []
    for text in _passages():
        ids = [tokenizer.end_of_text, *tokenizer.encode(text)[:TOKENS]]
        tokens = torch.tensor(ids, device=decoder.head_weight.device)
        logits = decoder.logits(decoder(tokens[None, :-1], alone=True))[0]
        losses.append(F.cross_entropy(logits, tokens[1:], reduction="none"))
    return torch.cat(losses).mean().item()


@cache
def _passages() -> list[str]:
    """Documents from all over the corpus."""
    with lzma.open(BUILT_IN, "rt", encoding="utf-8") as file:
        lines = file.readlines()
    return [json.loads(lines[number * len(lines) // PASSAGES])["text"] for number in range(PASSAGES)]


def _answered(decoder: Decoder, tokenizer: Tokenizer, questions: list[str]) -> list[str]:
    """Those of the quiz whose greedy answer is right."""
    chat = Chat(tokenizer)
    prompts = [chat.prompt([{"role": "user", "content": question}]) for question in questions]
    answers = Generator(decoder).generate(prompts, chat.stop_ids, Sampling(ANSWER_TOKENS, 0.0), len(prompts))
    texts = map(tokenizer.decode, answers)
    return [question for question, text in zip(questions, texts, strict=True) if QUIZ[question] in text]
