"""`trainer.strategy=ddp`. Every rank holds the whole model, and the ranks average their gradients."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from capstan.refusal import Refusal
from capstan.run.internals import MainStreamDDP, has_unsent_gradients
from data.batches import split_step


class ReplicatedStrategy(MainStreamDDP):
    """DDP that holds the gradients once, in its buckets.

    A gradient that is None at the start of a step gets memory of its own until the step's last micro-batch. So where a
    step has several, it starts from the buckets, set to zero. With `find_unused_parameters`, None has a meaning.
    """

    model: Any
    lightning_module: Any

    def __init__(self, find_unused_parameters: bool = False, **arguments: Any) -> None:
        super().__init__(gradient_as_bucket_view=True, find_unused_parameters=find_unused_parameters, **arguments)
        self.finds_unused = find_unused_parameters
        self._in_buckets: dict[Tensor, Any] = {}  # by weight: its gradient

    def setup(self, trainer: Trainer) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        micro_batches, _ = split_step(data.global_batch_size, data.batch_size, self.world_size)
        self._accumulates = micro_batches > 1
        super().setup(trainer)

    def configure_ddp(self) -> None:
        if self.finds_unused or not self._accumulates:
            return super().configure_ddp()
        ignored = getattr(self.model, "_ddp_params_and_buffers_to_ignore", ())
        weights = [weight for name, weight in self.model.named_parameters() if name not in ignored]
        weights = [weight for weight in weights if weight.requires_grad]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        super().configure_ddp()  # which moves those into its buckets
        self._in_buckets = {weight: weight.grad for weight in weights}

    def training_step(self, *arguments: Any, **named: Any) -> Any:
        if self._in_buckets:
            torch._foreach_zero_(list(self._in_buckets.values()))
        for weight in self._in_buckets:
            weight.grad = self._in_buckets[weight]
            self._in_buckets[weight] = None  # DDP may replace its buckets in this step, and the old ones must go
        return super().training_step(*arguments, **named)

    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        if not self.model.require_backward_grad_sync:
            return
        if has_unsent_gradients(self.model):  # the others wait for them, and would take any collective for that one
            step = self.lightning_module.global_step + 1
            raise Refusal(
                f"On rank {self.global_rank}, a weight got no gradient at step {step}, and DDP waits for all.\n"
                "Set trainer.strategy=ddp_find_unused_parameters_true."
            )
        self._in_buckets = {weight: weight.grad for weight in self._in_buckets}
