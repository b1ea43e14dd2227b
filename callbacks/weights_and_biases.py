"""Log a run to Weights & Biases, and offline where there is no login."""

import importlib.util
import re
import secrets
from contextlib import suppress
from typing import Any, Literal

from lightning.pytorch import LightningModule

from capstan.refusal import Refusal, say
from capstan.run.base import RunCallback, require
from capstan.run.metrics import Row
from capstan.run.side_jobs import side_job
from capstan.run.trainer import RunTrainer
from data.errors import first_line

# Logged and kept, but given no panel unless the user adds one.
_HIDDEN = re.compile(
    r"health/.*/(layer_\d+|outside_layers)|perf/(?!tokens_per_s|mfu).*|step|tokens|flops|parameters.*"
    r"|train/(skipped_in_a_row|sampled_softmax)"
)


@side_job("W&B")
class WeightsAndBiases(RunCallback):
    """One W&B run per training run, continued by a resume and closed with the exit code.

    Rows are plotted against their `step` key. W&B's own step counter only goes up, and would drop the steps that a
    resume repeats. A setting left at None follows W&B's own, such as WANDB_PROJECT.
    """

    def __init__(
        self,
        project: str | None = None,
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
        if tags := [str(tag) for tag in (tags if isinstance(tags, list) else [tags]) if tag is not None]:
            self._options["tags"] = tags
        self.mode, self.timeout = mode, timeout
        self.id: str | None = None
        self.run: Any = None
        self._earlier: dict[str, Any] = {}  # the state in the checkpoint
        self._sent = 0  # W&B's own counter
        self._hidden: set[str] = set()

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        import wandb

        # A sweep can resume one checkpoint into many folders. Its jobs have names or a group of their own.
        renamed = any(self._options.get(key) not in (None, self._earlier.get(key)) for key in ("name", "group"))
        if self.id is None or trainer.folder.branch or (renamed and not trainer.folder.in_place):
            self.id = secrets.token_hex(4)
        else:  # one more, for a table of samples sent after the checkpoint
            self._sent = self._earlier.get("sent", trainer.folder.first_step) + 1
        try:
            note = self._start(wandb, trainer)
        except (wandb.errors.UsageError, ValueError) as error:
            raise Refusal(f"W&B cannot start: {error}\nCheck the logger.* settings, or set logger=none.") from error
        self.id = self.run.id  # a W&B sweep keeps its own
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")
        self.run.summary["paths"] = trainer.module.paths
        say(f"W&B: {note}")

    def _start(self, wandb: Any, trainer: RunTrainer) -> str:
        theirs = wandb.setup().settings
        defaults = {"project": theirs.project or "capstan", "name": theirs.run_name or trainer.folder.path.name}

        def start(mode: str, run_id: str | None = theirs.run_id or self.id) -> Any:
            return wandb.init(
                **(defaults | self._options),
                id=run_id,
                dir=trainer.folder.path,
                config=trainer.folder.config,
                mode=mode,
                resume="allow" if mode == "online" else None,
                settings=wandb.Settings(
                    silent=True, console="off", init_timeout=self.timeout, finish_timeout=self.timeout
                ),
            )

        mode, reason = self.mode or theirs.mode, ""
        try:
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                mode, reason = "offline", "no login found, so "
        except wandb.errors.AuthenticationError as error:
            mode, reason = "offline", f"the API key is not valid ({first_line(error)}), so "
        if mode == "online":
            try:
                self.run = start(mode)
                return self.run.url
            except wandb.errors.CommError as error:
                mode, reason = "offline", f"could not connect ({first_line(error)}), so "
                self.run = start(mode, secrets.token_hex(4))  # the client still holds the id of the failed attempt
        else:
            self.run = start(mode)
        if mode == "offline":
            return f"{reason}logging offline to {trainer.folder.path / 'wandb'}; `wandb sync` uploads it."
        return mode

    def on_row(self, trainer: RunTrainer, row: Row) -> None:
        for key in filter(_HIDDEN.fullmatch, row.keys() - self._hidden if self.run else ()):
            self._hidden.add(key)
            self.job.submit(self.run.define_metric, key, step_metric=None if key == "step" else "step", hidden=True)
        self.log_values(row)

    def log_values(self, values: dict[str, Any]) -> None:
        """Send `step` and anything that W&B can log, such as a table. On rank 0."""
        if self.run is not None and not self.job.failed:
            counter = {"step": self._sent, "commit": True} if self.run.offline else {}  # online, the server counts on
            self.job.submit(self.run.log, dict(values), **counter)
            self._sent += 1

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        if self.run is not None:
            self.job.submit(self._finish, exit_code)
            if not self.job.finish(self.timeout + 10):
                raise TimeoutError("it does not answer, and may lack the last rows")

    def _finish(self, exit_code: int) -> None:
        import wandb

        try:
            self.run.finish(exit_code=exit_code)
        except Exception:  # a scheduler's signal ends W&B's helper process too
            with suppress(Exception, SystemExit):
                wandb.teardown(exit_code)  # or it fails again at exit, with a traceback
            raise

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id, "sent": self._sent} | {key: self._options.get(key) for key in ("name", "group")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.id, self._earlier = state_dict["id"], state_dict
