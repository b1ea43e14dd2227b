"""The training step and validation, as a LightningModule. One Lightning batch is one optimizer step."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from model import Decoder, SettingError
from model.backends.cuda_graph import GraphedStep
from model.backends.sharding import gather, local, shard
from model.decoder import plain_decoder
from model.optim import DecoderOptimizer, OptimConfig
from model.optim.guard import GradientGuard
from model.optim.muon import muon_path


class LanguageModel(LightningModule):
    """A decoder with its loss and optimizer.

    A step never waits for the device: its figures stay there, in `step_metrics` and in Lightning's `callback_metrics`.
    `loss` is a `losses.LinearCrossEntropy`. `valid_bytes` gives each validation source's size in UTF-8 bytes, or 0
    where the tokenizer loses text; by default it is the data module's.
    """

    def __init__(
        self,
        decoder: Decoder,
        loss: Any,
        optim: OptimConfig,
        compute_dtype: torch.dtype = torch.float32,
        seed: int = 0,
        valid_bytes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.decoder, self.loss, self.optim = decoder, loss, optim
        self.compute_dtype, self.seed, self.valid_bytes = compute_dtype, seed, dict(valid_bytes or {})
        self.initial_optimizer_state: dict[str, Any] | None = None
        self.paths: dict[str, str] = {}
        self.step_metrics: dict[str, Tensor | float] = {}
        self.validation_metrics: dict[str, float] = {}
        self._configured = False

    @property
    def sharded(self) -> bool:
        return isinstance(self.trainer.strategy, ModelParallelStrategy)

    @property
    def _ranks(self) -> Any:
        return dist.group.WORLD if self.trainer.world_size > 1 else None

    def setup(self, stage: str) -> None:
        self.configure_model()  # Lightning's own call comes later, under a default device that trials must not meet

    def configure_model(self) -> None:
        if self._configured:
            return
        if getattr(self.trainer.precision_plugin, "scaler", None):
            raise SettingError("LanguageModel scales the loss itself. Set its compute_dtype, not the precision.")
        self._configured = True
        self.valid_bytes = self.valid_bytes or self.trainer.datamodule.valid_bytes  # type: ignore[attr-defined]
        device = self.trainer.strategy.root_device
        if not self.sharded:
            self.to(device)
        paths = self.decoder.prepare(device, self.compute_dtype)
        self.paths = {**paths.describe(), "loss": self.loss.prepare(device, self.compute_dtype, self.decoder)}
        if self.sharded:  # only now, since the backends' trials copy whole modules
            shard(self.decoder, self.device_mesh["data_parallel"])  # type: ignore[index]
            self.paths["sharding"] = "fsdp2"
        if self.optim.name == "muon":
            self.paths["muon"] = muon_path(device)
        self._micro_step: Callable[..., Tensor] = self.micro_step
        self._next_micro_step: Callable[..., Tensor] = self.micro_step
        if paths.cuda_graph and (self.decoder.config.cuda_graph is True or not self._backward_has_hooks()):
            # Recorded at the second step, when the optimizer's state exists and so counts in the peak memory.
            self._next_micro_step = GraphedStep(self.micro_step, self.decoder.parameters())
            self.paths["step"] = "cuda graph"
        scale_loss = self.compute_dtype == torch.float16
        self.guard = GradientGuard(self.optim.grad_clip, self.optim.spike_factor, scale_loss, device)

    def teardown(self, stage: str) -> None:
        self._configured = False

    def _backward_has_hooks(self) -> bool:
        """Whether the ranks or a callback need Python to run during a backward pass, which a graph leaves out."""
        return isinstance(self.trainer.strategy, ParallelStrategy) or any(
            is_overridden(hook, callback)
            for callback in self.trainer.callbacks  # type: ignore[attr-defined]
            for hook in ("on_before_backward", "on_after_backward")
        )

    def configure_optimizers(self) -> DecoderOptimizer:
        if self.trainer.max_steps < 1:
            raise SettingError("The schedule needs the run's length. Give the Trainer max_steps.")
        self.optimizer = DecoderOptimizer(self.decoder, self.optim, self._ranks)
        if self.initial_optimizer_state is not None:
            self.optimizer.load_state_dict(self.initial_optimizer_state)
            self.initial_optimizer_state = None
        return self.optimizer

    def on_train_start(self) -> None:
        self._set_rate()

    def _set_rate(self) -> None:
        """For the coming step, and before it starts, which is when LearningRateMonitor looks."""
        self._factor = self.optim.factor(self.global_step, self.trainer.max_steps)
        self.optimizer.set_rate(self._factor)

    def transfer_batch_to_device(self, batch: dict[str, Any], device: torch.device, dataloader_idx: int) -> Any:
        if self.trainer.training:
            self._set_rate()
            self.host_document_ids, self.host_targets = batch["document_ids"], batch["targets"]  # for counting FLOPs
        asynchronous = device.type == "cuda"
        return {
            key: v.to(device, non_blocking=asynchronous) if isinstance(v, Tensor) else v for key, v in batch.items()
        }

    def training_step(self, batch: dict[str, Any]) -> None:
        """`inputs`, `targets` and `document_ids` are [micro_batches, sequences, seq_len]."""
        step, ranks, strategy = self.global_step, self.trainer.world_size, self.trainer.strategy
        self._reseed(step)
        # Ranks average their gradients, so this makes the loss the mean over all the step's targets, however split.
        divisor = max(batch["target_count"], 1) / ranks
        count = len(batch["inputs"])
        parts = []
        for index in range(count):
            # DDP waits for the last one. FSDP2 reduces each, and so never holds whole gradients.
            early = index < count - 1 and isinstance(strategy, ParallelStrategy)
            with strategy.block_backward_sync() if early else nullcontext():  # type: ignore[attr-defined]
                inputs, targets, ids = (batch[key][index] for key in ("inputs", "targets", "document_ids"))
                parts.append(self._micro_step(inputs, targets, ids, divisor))
        losses, self._micro_step = sum(parts[1:], start=parts[0]), self._next_micro_step
        if ranks > 1:
            dist.all_reduce(losses.div_(ranks))  # Lightning's `reduce` adds a barrier, which makes the host wait

        norm, gradient_divisor, skip = self.guard([p.grad for p in self.optimizer.weights if p.grad is not None])
        self.optimizers().step(divisor=gradient_divisor, skip=skip)  # type: ignore[union-attr, call-overload]
        self.optimizer.zero_grad(set_to_none=True)

        self.step_metrics = {
            "train/loss": losses[0],
            "train/z_loss": losses[1],
            "lr": torch.tensor(self.optim.lr * self._factor, dtype=torch.float64),  # on the host: a copy would wait
            "grad_norm": norm,
            "train/skipped_steps": self.guard.skipped,
            "train/skipped_in_a_row": self.guard.skipped_in_a_row,
            **getattr(self.loss, "step_metrics", dict)(),
        }
        if self.guard.scale_loss:
            self.step_metrics["train/loss_scale"] = self.guard.loss_scale
        self.log_dict(self.step_metrics)

    def micro_step(self, inputs: Tensor, targets: Tensor, document_ids: Tensor, divisor: float | Tensor) -> Tensor:
        """Forward and backward of [sequences, seq_len]. Returns its share of the step's [cross-entropy, z-loss]."""
        states = self.decoder(inputs, document_ids)
        objective, cross_entropy, z_loss = self.loss(states, self.decoder.head_weight, targets, divisor=divisor)
        self.manual_backward(objective * self.guard.loss_scale if self.guard.scale_loss else objective)
        return torch.stack((cross_entropy, z_loss))

    def _reseed(self, step: int) -> None:
        """Random state is a function of (seed, step, rank), so a checkpoint needs none."""
        digest = hashlib.blake2b(f"{self.seed} {step} {self.global_rank}".encode(), digest_size=7).digest()
        seed = int.from_bytes(digest)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would visit every backend and every GPU
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def on_validation_epoch_start(self) -> None:
        # Per source: summed cross-entropy in nats, and targets.
        device = "cpu" if self.device.type == "mps" else self.device  # Apple GPUs have no fp64
        self._sums = torch.zeros(len(self.valid_bytes), 2, dtype=torch.float64, device=device)

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        states = self.decoder(batch["inputs"], batch["document_ids"], alone=True)
        logprobs = self.loss.token_logprobs(states, self.decoder.head_weight, batch["targets"])
        logprobs, targets, source = (t.to(self._sums.device) for t in (logprobs, batch["targets"], batch["source"]))
        sums = torch.stack((-logprobs.double().sum(1), (targets >= 0).double().sum(1)), dim=1)
        self._sums.index_add_(0, source, sums)

    def on_validation_epoch_end(self) -> None:
        if self.sharded:
            self.decoder.reshard()  # type: ignore[operator]  # no backward pass has let the head go
        trainer: Any = self.trainer
        sums = self.trainer.strategy.reduce(self._sums, reduce_op="sum").cpu()
        sets = {"val": (*sums.sum(0).tolist(), sum(self.valid_bytes.values()))}
        if len(self.valid_bytes) > 1:
            sources = zip(self.valid_bytes.items(), sums.tolist(), strict=True)
            sets |= {f"val/{name}": (nats, targets, size) for (name, size), (nats, targets) in sources if targets}
        # Bytes are known for whole sources only, so `limit_val_batches` leaves bits per byte out.
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        whole = batches[0] == len(trainer.val_dataloaders)
        self.validation_metrics = {}
        for name, (nats, targets, size) in sets.items():
            self.validation_metrics[f"{name}/loss"] = nats / targets
            if whole and all(self.valid_bytes.values()):
                self.validation_metrics[f"{name}/bits_per_byte"] = nats / math.log(2) / size
        if trainer.sanity_checking:
            return
        for key, value in self.validation_metrics.items():  # the same on every rank
            self.log(key, torch.tensor(value, dtype=torch.float64), prog_bar=key == "val/loss", batch_size=1)

    def whole_decoder(self) -> Decoder:
        """One that rank 0 can run alone, between steps. Every rank must call this, since shards are gathered for it."""
        if not self.sharded:
            return self.decoder
        # By way of main memory: if the GPU has no room, rank 0 finds that out when no other rank waits for it.
        weights = {name: gather(local(tensor), tensor) for name, tensor in self.decoder.state_dict().items()}
        if not self.trainer.is_global_zero:
            return self.decoder
        twin = plain_decoder(self.decoder.config, weights).to(self.device)
        twin.compute_dtype = self.compute_dtype
        return twin

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["gradient_guard"] = self.guard.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.guard.load_state_dict(checkpoint["gradient_guard"])
