"""Log a run to Weights & Biases, and offline where there is no login."""

import importlib.util
import secrets
import sys
from typing import Any, Literal

from lightning.pytorch import LightningModule

from capstan.refusal import Refusal
from capstan.run.base import RunCallback, require
from capstan.run.metrics import Row
from capstan.run.trainer import RunTrainer


class WeightsAndBiases(RunCallback):
    """One W&B run per training run, continued by a resume and closed with the exit code.

    Rows are plotted against their `step` key. W&B's own step counter only goes up, and would drop the steps that a
    resume repeats.
    """

    def __init__(
        self,
        project: str = "capstan",
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
        timeout: float = 60,
    ) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise Refusal("wandb is not installed. Install it, or set logger=none.")
        require("logger.mode", mode, Literal["online", "offline", "disabled"] | None)
        named = {"project": project, "entity": entity, "name": name, "group": group}
        self._options: dict[str, Any] = {key: str(value) for key, value in named.items() if value is not None}
        self._options["tags"] = [str(tag) for tag in (tags if isinstance(tags, list) else [tags]) if tag is not None]
        self.mode, self.timeout = mode, timeout
        self.id: str | None = None
        self.run: Any = None
        self._earlier_name: str | None = None

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        import wandb

        # A sweep can resume one checkpoint into many folders. Each of its jobs has a name of its own.
        renamed = not trainer.folder.in_place and self._options.get("name") not in (None, self._earlier_name)
        if self.id is None or trainer.folder.branch or renamed:
            self.id = secrets.token_hex(4)
        try:
            note = self._start(wandb, trainer)
        except (wandb.errors.UsageError, ValueError) as error:
            raise Refusal(f"W&B cannot start: {error}\nCheck the logger.* settings, or set logger=none.") from error
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")
        self.run.summary["paths"] = trainer.module.paths
        print(f"W&B: {note}", file=sys.stderr, flush=True)

    def _start(self, wandb: Any, trainer: RunTrainer) -> str:
        def start(mode: str, run_id: str | None = self.id) -> Any:
            return wandb.init(
                **{"name": trainer.folder.path.name, **self._options},
                id=run_id,
                dir=trainer.folder.path,
                config=trainer.folder.config,
                mode=mode,
                resume="allow" if mode == "online" else None,
                settings=wandb.Settings(
                    silent=True, console="off", init_timeout=self.timeout, finish_timeout=self.timeout
                ),
            )

        mode, reason = self.mode or wandb.setup().settings.mode, ""
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode, reason = "offline", "no login found, so "
        if mode == "online":
            try:
                self.run = start(mode)
                return self.run.url
            except wandb.errors.CommError as error:
                mode, reason = "offline", f"could not connect ({str(error).splitlines()[0]}), so "
                self.run = start(mode, secrets.token_hex(4))  # the client still holds the id of the failed attempt
        else:
            self.run = start(mode)
        if mode == "offline":
            return f"{reason}logging offline to {trainer.folder.path / 'wandb'}; `wandb sync` uploads it."
        return mode

    def on_row(self, trainer: RunTrainer, row: Row) -> None:
        self.log_values(row)

    def log_values(self, values: dict[str, Any]) -> None:
        """Send `step` and anything that W&B can log, such as a table. On rank 0."""
        if self.run is None:
            return
        try:
            self.run.log(dict(values))
        except Exception as error:  # a scheduler's signal ends W&B's helper process too; the run must still be saved
            self.run = None
            print(f"Warning: W&B stopped working ({error!r}). The run goes on without it.", file=sys.stderr)

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        if self.run is not None:
            self.run.finish(exit_code=exit_code)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id, "name": self._options.get("name")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.id, self._earlier_name = state_dict["id"], state_dict["name"]
