"""Every so often, measure what can go wrong in this architecture."""

from typing import Any

import torch
from torch import Tensor

from capstan.run.base import RunCallback, checked
from capstan.run.side_jobs import side_job
from model.backends.sharding import local, norms, together
from model.checks.probe import probe
from model.settings import Count


@side_job("the health check")
class Health(RunCallback):
    """Logs under `health/`, every `every_n_steps` and at the last step, on rank 0 and without waiting for the device.

    - For each layer and for the rest, the norm of the gradient before clipping and of the update.
    - For each layer that has them, the largest attention score and the shares of scores and gates near their caps;
      and the mean log-partition. They come from a plain forward pass over the start of the step's first sequence.

    Under FSDP2 every rank takes part, and rank 0 does wait, for the weights that it gathers.
    """

    @checked("callbacks.health")
    def __init__(self, every_n_steps: Count = 500) -> None:
        self.every_n_steps = every_n_steps
        self._before: list[Tensor] = []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        blocks = pl_module.decoder.blocks
        layers = {weight: f"layer_{index}" for index, block in enumerate(blocks) for weight in block.parameters()}
        self._weights: list[Tensor] = pl_module.optimizer.weights
        self._groups: dict[str, list[int]] = {}
        for index, weight in enumerate(self._weights):
            self._groups.setdefault(layers.get(weight, "outside_layers"), []).append(index)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        step = trainer.global_step + 1
        is_due = step % self.every_n_steps == 0 or step == trainer.max_steps
        if not (is_due and (trainer.is_global_zero or pl_module.sharded)):
            return
        with together(self._weights[0]):
            found = pl_module.optimizer.gradients()
            gradients = [found.get(weight, local(weight).new_zeros(1)) for weight in self._weights]
            sizes = self._norms(gradients)
            self._gradient_shares = {name: norm / sizes["all"] for name, norm in sizes.items() if name != "all"}
            self._before = [local(weight).detach().clone() for weight in self._weights]  # the activations are gone

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._before:
            return
        with together(self._weights[0]):
            sizes = self._step_sizes(pl_module.step_metrics["grad_norm"])
        if trainer.is_global_zero:  # before the forward pass, which edited code may not survive
            trainer.collect({f"health/{key}": value for key, value in sizes.items()})

        decoder = pl_module.whole_decoder()
        if trainer.is_global_zero:
            found = probe(decoder, batch["inputs"][0, :1], batch["document_ids"][0, :1])
            scores = [score for key, score in found.items() if key.startswith("max_score/")]
            if scores:
                found["max_score"] = torch.stack(scores).max()
            trainer.collect({f"health/{key}": value for key, value in found.items()})

    def _step_sizes(self, gradient_norm: Tensor) -> dict[str, Tensor]:
        """`gradient_norm` is the step's own, which is free of fp16's loss scale."""
        updates, self._before = self._before, []
        for update, weight in zip(updates, self._weights, strict=True):
            update -= local(weight)
        sizes = {f"update_norm/{name}": norm for name, norm in self._norms(updates).items()}
        sizes["weight_norm"] = self._norms(self._weights)["all"]
        return sizes | {f"grad_norm/{name}": share * gradient_norm for name, share in self._gradient_shares.items()}

    def _norms(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        each = norms(tensors, like=self._weights[0]).unbind()
        groups = {name: torch.stack([each[i] for i in indices]).norm() for name, indices in self._groups.items()}
        return {**groups, "all": torch.stack(list(groups.values())).norm()}
