"""Continue fixed prompts as the run goes, into samples.jsonl and W&B, and print one at the end."""

import json
from typing import Annotated, Any

from lightning.pytorch import LightningModule

from callbacks.weights_and_biases import WeightsAndBiases
from capstan.refusal import Refusal, say
from capstan.run.base import RunCallback, require
from capstan.run.metrics import to_json
from capstan.run.trainer import RunTrainer
from model import SettingError
from model.generation import Sampling, continuation_text, generate, plain_decoder
from model.settings import Count, Rule

FILE = "samples.jsonl"
COLUMNS = ["step", "prompt", "continuation"]
Prompts = Annotated[list[str], Rule("""a list of texts in quotes, such as '["Once, ","1984"]'""")]


class Samples(RunCallback):
    """Samples on rank 0 every `every_n_steps` and at the last step, as `capstan generate` would with these settings.

    It runs a plain twin of the decoder on the same weights and draws from its own random streams, so training's
    compiled code, mode and random state are not touched.
    """

    def __init__(
        self,
        prompts: list[str],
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

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        run = trainer.folder
        if trainer.is_global_zero and run.earlier_folder and (earlier := run.earlier_folder / FILE).is_file():
            rows = map(json.loads, earlier.read_bytes().splitlines())
            self.rows = [row for row in rows if row["step"] <= run.first_step]  # the later ones will come again

    def on_step_end(self, trainer: RunTrainer) -> None:
        due = trainer.at_last_step or (self.every_n_steps and trainer.global_step % self.every_n_steps == 0)
        if not (due and self.prompts and trainer.is_global_zero):
            return
        trainer.paused = True
        self.rows += self._sample(trainer)
        trainer.folder.write(FILE, "".join(map(to_json, self.rows)))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightsAndBiases):
                import wandb

                table = wandb.Table(columns=[*COLUMNS], data=[[row[key] for key in COLUMNS] for row in self.rows])
                callback.log_values({"step": trainer.global_step, "samples": table})

    def _sample(self, trainer: Any) -> list[dict[str, Any]]:
        decoder, tokenizer = trainer.module.decoder, trainer.datamodule.tokenizer
        prompts = [[tokenizer.end_of_text, *tokenizer.encode(prompt)] for prompt in self.prompts]
        twin = plain_decoder(decoder.config, decoder.state_dict())
        continuations = generate(twin, prompts, tokenizer.end_of_text, self.sampling)
        return [
            {
                "step": trainer.global_step,
                "prompt": text,
                "continuation": continuation_text(tokenizer.decode, ids[1:], new),
            }
            for text, ids, new in zip(self.prompts, prompts, continuations, strict=True)
        ]

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        latest = [row for row in self.rows if row["step"] == trainer.global_step]
        if exit_code == 0 and latest:
            say(f"Sample: {latest[0]['prompt'] + latest[0]['continuation']!r}")
