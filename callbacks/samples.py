"""Continue fixed prompts as the run goes, into samples.jsonl and W&B, and print one at the end."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.weights_and_biases import WeightsAndBiases
from capstan.refusal import Refusal, say
from capstan.run.base import RunCallback, require
from capstan.run.side_jobs import side_job
from capstan.run.storage.logs import Log, continue_log
from capstan.run.trainer import RunTrainer
from data import TextDataModule
from data.chat.template import Chat
from model import Decoder, SettingError
from model.generation.generator import Generator, Sampling, continuation_text, plain_decoder
from model.settings import Count, Rule

FILE = "samples.jsonl"
COLUMNS = ["step", "prompt", "continuation"]
HELD_OUT = 3  # conversations that `auto` takes its prompts from
Prompts = Annotated[list[str] | Literal["auto"], Rule("""auto, or a list of texts in quotes: '["Once, ","1984"]'""")]


@side_job("sampling")
class Samples(RunCallback):
    """Samples on rank 0 every `every_n_steps` and at the last step, as `capstan generate` would with these settings.

    `prompts="auto"` is "The", or in a run on conversations the beginnings of some that are held out.

    It runs a plain twin of the decoder on the same weights and draws from its own random streams, so training's
    compiled code, mode and random state are not touched. Where other ranks would wait for it, it samples in the
    background, from a copy of the weights on the CPU.
    """

    def __init__(
        self,
        prompts: Prompts,
        every_n_steps: int | None = 1000,
        max_new_tokens: int = 64,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> None:
        require("callbacks.samples.prompts", prompts or [""], Prompts)
        require("callbacks.samples.every_n_steps", every_n_steps, Count | None)
        try:
            self.sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
        except SettingError as error:
            raise Refusal(f"callbacks.samples.{error}") from None
        self.prompts, self.every_n_steps = prompts, every_n_steps
        self.rows: list[dict[str, Any]] = []
        self.paths = ""
        self._cache_checks: tuple[bool, bool] | None = None
        self.chat: Chat | None = None
        self._encoded: list[tuple[str, list[int]]] = []  # each prompt's text and ids

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.log_file = Log(trainer.folder.path / FILE)
            self.rows = [row for row in continue_log(trainer.folder, FILE) if row.keys() >= set(COLUMNS)]
            if all(rows.documents.store.conversations for rows in trainer.datamodule.sources):
                self.chat = Chat(trainer.datamodule.tokenizer)
            self._encoded = self._encode(trainer.datamodule)

    def _encode(self, data: TextDataModule) -> list[tuple[str, list[int]]]:
        tokenizer, chat = data.tokenizer, self.chat
        texts = ["The"] if self.prompts == "auto" else self.prompts or []
        if chat is None:
            return [(text, [tokenizer.end_of_text, *tokenizer.encode(text)]) for text in texts]
        held_out = data.valid_prompts(HELD_OUT) if self.prompts == "auto" else []
        if not held_out:
            return [(text, chat.prompt([{"role": "user", "content": text}])) for text in texts]
        # A lone question is shown without the template around it.
        before, _, after = tokenizer.decode(chat.prompt([{"role": "user", "content": "@@"}])).partition("@@")
        return [(tokenizer.decode(ids).removeprefix(before).removesuffix(after), ids) for ids in held_out]

    def on_step_end(self, trainer: RunTrainer) -> None:
        step = trainer.global_step
        due = trainer.at_last_step or (self.every_n_steps and step % self.every_n_steps == 0)
        if not (due and self.prompts):
            return
        trainer.paused = True
        decoder = trainer.validated_decoder()
        if not trainer.is_global_zero:
            return
        weights = decoder.state_dict()
        if trainer.at_last_step or trainer.world_size == 1:
            self.job.finish()
            self._sample(trainer, step, self._generator(decoder, weights))
        elif self.job.backlog:
            say(f"Leaving out the samples of step {step}, since earlier ones are not done.")
        else:
            copies = {name: t.to("cpu", copy=True) for name, t in weights.items()}
            self.job.submit(self._sample, trainer, step, self._generator(decoder, copies))

    def _generator(self, decoder: Decoder, weights: Mapping[str, Tensor]) -> Generator:
        """For the training thread to call: its trials borrow torch's random state."""
        weights = {name: weight.cpu() if weight.is_mps else weight for name, weight in weights.items()}  # no fp64
        twin = plain_decoder(decoder.config, weights)
        in_bf16 = twin.head_weight.is_cuda and decoder.dtype == torch.bfloat16
        generator = Generator(twin, torch.bfloat16 if in_bf16 else None, self._cache_checks)
        self._cache_checks = generator.cache_checks
        return generator

    def _sample(self, trainer: RunTrainer, step: int, generator: Generator) -> None:
        tokenizer = trainer.datamodule.tokenizer
        stop_ids = {tokenizer.end_of_text, *trainer.folder.base.get("stop_ids", ())}
        if self.chat:
            stop_ids |= self.chat.stop_ids
        continuations = generator.generate([ids for _, ids in self._encoded], stop_ids, self.sampling)
        if generator.device.type == "cuda" or not generator.fixed:  # else there was nothing to choose
            self.paths = generator.describe()
        rows = [
            {"step": step, "prompt": text, "continuation": continuation_text(tokenizer.decode, ids[1:], new)}
            for (text, ids), new in zip(self._encoded, continuations, strict=True)
        ]
        self.rows += rows
        self.log_file.append(*rows)
        for callback in trainer.callbacks:
            if isinstance(callback, WeightsAndBiases):
                import wandb

                table = wandb.Table(columns=[*COLUMNS], data=[[row[key] for key in COLUMNS] for row in self.rows])
                callback.log_values({"step": step, "samples": table})

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        self.job.finish(30)
        latest = [row for row in self.rows if row["step"] == trainer.global_step]
        if exit_code == 0 and latest:
            if self.paths:
                say(f"Sampled with {self.paths}")
            prompt, new = latest[0]["prompt"], latest[0]["continuation"]
            say(f"Sample: {prompt!r} gets the answer {new!r}" if self.chat else f"Sample: {prompt + new!r}")
