"""Run tasks of lm-evaluation-harness as the run goes, into its metrics."""

import importlib.util
from typing import Annotated, Any

from capstan.inference.scoring import Scorer
from capstan.inference.trained import Trained
from capstan.refusal import Refusal
from capstan.run.base import RunCallback, require
from capstan.run.side_jobs import side_job
from capstan.run.trainer import RunTrainer
from model.decoder import plain_decoder
from model.settings import Count, Rule, Whole

Tasks = Annotated[list[str] | str, Rule("a list of task names and task files, such as [hellaswag,mine.yaml]")]


@side_job("a benchmark")
class Benchmarks(RunCallback):
    """Logs `eval/TASK/METRIC` every `every_n_steps` and at the last step, as `capstan eval` would find them.

    Rank 0 scores a twin of the decoder on the same weights, so training's compiled code and mode are not touched.
    """

    def __init__(
        self,
        tasks: list[str] | str | None = None,
        every_n_steps: int | None = 2000,
        num_fewshot: int | None = None,
        limit: int | None = None,
    ) -> None:
        require("callbacks.benchmarks.tasks", tasks or [""], Tasks)
        require("callbacks.benchmarks.every_n_steps", every_n_steps, Count | None)
        require("callbacks.benchmarks.num_fewshot", num_fewshot, Whole | None)
        require("callbacks.benchmarks.limit", limit, Count | None)
        self.every_n_steps, self.num_fewshot, self.limit = every_n_steps, num_fewshot, limit
        self._tasks: Any = None
        if tasks:  # now, so that a wrong name or too many examples cost no training
            if importlib.util.find_spec("lm_eval") is None:
                raise Refusal("callbacks.benchmarks.tasks need lm-evaluation-harness: pip install lm-eval")
            from capstan.inference.harness import load_tasks, set_examples

            self._tasks = load_tasks([tasks] if isinstance(tasks, str) else tasks)
            set_examples(self._tasks, num_fewshot)

    def on_before_row(self, trainer: RunTrainer) -> None:
        due = trainer.at_last_step or (self.every_n_steps and trainer.global_step % self.every_n_steps == 0)
        if not (self._tasks and due):
            return
        trainer.paused = True
        decoder = trainer.validated_decoder()
        if not trainer.is_global_zero:
            return
        from capstan.inference.harness import HarnessModel, run_tasks, task_metrics

        twin = plain_decoder(decoder.config, decoder.state_dict())
        record = trainer.folder.record(trainer)  # what `capstan eval` would read from this step's checkpoint
        data = trainer.datamodule
        trained = Trained(twin, decoder.config, data.tokenizer, trainer.global_step, data.seq_len, record)
        try:
            model = HarnessModel(trained, Scorer(trained), data.seq_len)
            results = run_tasks(model, self._tasks, self.num_fewshot, self.limit, standard_errors=False)
            trainer.collect(task_metrics(results, self.limit))
        except Refusal as error:  # which would end the run
            raise RuntimeError(str(error)) from error
