"""The training step and validation, as a LightningModule. One Lightning batch is one optimizer step."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from losses import IGNORE_INDEX, LinearCrossEntropy
from losses.objectives import NextToken
from losses.totals import layers_share, merged, objective_share
from model.backends.cuda_graph import GraphedStep
from model.backends.private import hide_from_ddp
from model.backends.sharding import gather, local, shard
from model.backends.streams import IN_TURN, Streams
from model.decoder import Decoder, plain_decoder
from model.layer import MicroBatch
from model.optim import DecoderOptimizer, OptimConfig
from model.optim.guard import GradientGuard
from model.optim.muon import muon_path
from model.optim.tables import TableGradients
from model.settings import SettingError


class LanguageModel(LightningModule):
    """A decoder with its loss and optimizer.

    A step never waits for the device: its figures stay there, in `step_metrics` and in Lightning's `callback_metrics`.
    `loss` validates, and `objective` trains; by default that is `loss` on the next token. `valid_bytes` gives each
    validation source's size in UTF-8 bytes, or 0 where the tokenizer loses text; by default it is the data module's.
    """

    def __init__(
        self,
        decoder: Decoder,
        loss: LinearCrossEntropy,
        optim: OptimConfig,
        compute_dtype: torch.dtype = torch.float32,
        seed: int = 0,
        valid_bytes: Mapping[str, int] | None = None,
        objective: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.decoder = decoder
        self.loss = loss
        self.optim = optim
        self.compute_dtype = compute_dtype
        self.seed = seed
        self.valid_bytes = dict(valid_bytes or {})
        self._objective = [objective or NextToken(loss)]  # in a list, so that its weights are neither saved nor trained

        self.initial_optimizer_state: dict[str, Any] | None = None
        self.paths: dict[str, str] = {}
        self.step_metrics: dict[str, Tensor | float] = {}
        self.validation_metrics: dict[str, float] = {}
        self._figure_names = ["loss", "z_loss"]  # of what `micro_step` returns
        self._configured = False

    @property
    def objective(self) -> nn.Module:
        return self._objective[0]

    @property
    def sharded(self) -> bool:
        return isinstance(self.trainer.strategy, ModelParallelStrategy)

    # Set-up

    def setup(self, stage: str) -> None:
        self.configure_model()  # Lightning's own call comes later, under a default device that trials must not meet

    def configure_model(self) -> None:
        if self._configured:
            return
        if getattr(self.trainer.precision_plugin, "scaler", None):
            raise SettingError("LanguageModel scales the loss itself. Set its compute_dtype, not the precision.")
        self._configured = True
        self.valid_bytes = self.valid_bytes or self.trainer.datamodule.valid_bytes  # type: ignore[attr-defined]
        device, dtype = self.trainer.strategy.root_device, self.compute_dtype
        if not self.sharded:
            self.to(device)

        if self.decoder.has_other_layers:
            seq_len = getattr(self.trainer.datamodule, "seq_len", 64)  # type: ignore[attr-defined]
            paths = self.decoder.prepare(device, dtype, seq_len=seq_len)
        else:  # the length is of no use then, and a subclass's `prepare` may not take it
            paths = self.decoder.prepare(device, dtype)
        self.paths = paths.describe()
        self.paths["loss"] = self.loss.prepare(device, dtype, self.decoder)
        self._prepare_objective(device)
        if self.sharded:  # only now, since the backends' trials copy whole modules
            shard(self.decoder, self.device_mesh["data_parallel"])  # type: ignore[index]
            self.paths["sharding"] = "fsdp2"
        if self.optim.name == "muon":
            self.paths["muon"] = muon_path(device)
        self._prepare_tables(device)

        self._micro_step: Callable[..., Tensor] = partial(self.table_gradients.watch, self.micro_step)
        self._next_micro_step: Callable[..., Tensor] = self._micro_step
        self._streams = IN_TURN
        if paths.cuda_graph and self._may_record():
            # Recorded at the second step, when the optimizer's state exists and so counts in the peak memory.
            self._next_micro_step = GraphedStep(self._micro_step, self.decoder.parameters())
            self._streams = Streams(device)  # beside a graph the optimizer has memory of its own anyway
            self.paths["step"] = "cuda graph"
        self._token_divisor = torch.ones((), device=device)
        self.guard = GradientGuard(self.optim.grad_clip, self.optim.spike_factor, dtype == torch.float16, device)

    def _prepare_objective(self, device: torch.device) -> None:
        objective: Any = self.objective.to(device)
        if hasattr(objective, "prepare"):
            self.paths["objective"] = objective.prepare(device, self.compute_dtype)
        if getattr(objective, "warning", ""):
            self.paths.setdefault("warning", objective.warning)
        untrained = [name for name, weight in objective.named_parameters() if weight.requires_grad]
        if untrained:
            self.paths["not trained"] = f"the objective's {', '.join(untrained)}. Put what must learn in a layer."

    def _prepare_tables(self, device: torch.device) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        step_tokens = getattr(data, "global_batch_size", 1) * getattr(data, "seq_len", 1)
        self.table_gradients = TableGradients(self.decoder, self.optim.sparse_tables, step_tokens, self.sharded)
        if self.table_gradients.candidates:
            self.paths["tables"] = self.table_gradients.describe(device)
            hide_from_ddp(self, self.table_gradients.tables)

    def _may_record(self) -> bool:
        """A graph leaves out the Python that ranks, callbacks or the objective would run during a pass."""
        if self.decoder.config.cuda_graph is True:
            return True
        if isinstance(self.trainer.strategy, ParallelStrategy):
            return False
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if is_overridden("on_before_backward", callback) or is_overridden("on_after_backward", callback):
                return False
        if not getattr(self.objective, "capturable", False):
            self.paths["step"] = "no cuda graph, since the objective does not set capturable = True"
            return False
        return True

    def configure_optimizers(self) -> DecoderOptimizer:
        if self.trainer.max_steps < 1:
            raise SettingError("The schedule needs the run's length. Give the Trainer max_steps.")
        ranks = dist.group.WORLD if self.trainer.world_size > 1 else None
        self.optimizer = DecoderOptimizer(self.decoder, self.optim, ranks)
        self.optimizer.streams = self._streams
        if self.initial_optimizer_state is not None:
            self.optimizer.load_state_dict(self.initial_optimizer_state)
            self.initial_optimizer_state = None
        return self.optimizer

    def teardown(self, stage: str) -> None:
        self._configured = False

    # Training

    def on_train_start(self) -> None:
        self._set_rate()

    def transfer_batch_to_device(self, batch: dict[str, Any], device: torch.device, dataloader_idx: int) -> Any:
        if self.trainer.training:
            self._set_rate()
            self.host_document_ids = batch["document_ids"]  # these two are for counting FLOPs
            self.host_targets = batch["targets"]
        moved = dict(batch)
        for key, value in batch.items():
            if isinstance(value, Tensor):
                moved[key] = value.to(device, non_blocking=device.type == "cuda")
        return moved

    def training_step(self, batch: dict[str, Any]) -> None:
        """`inputs`, `targets` and `document_ids` are [micro_batches, sequences, seq_len]."""
        self._reseed(self.global_step)
        figures = self._accumulate_gradients(batch)

        self.optimizer.row_gradients = self.table_gradients.take(self.trainer.world_size, self._streams)
        norm, divisor, skip = self.guard(list(self.optimizer.gradients().values()))
        self.optimizers().step(divisor=divisor, skip=skip)  # type: ignore[union-attr, call-overload]
        self.optimizer.zero_grad(set_to_none=True)
        self._share_buffers()
        self._log_step(figures, norm)

    def _accumulate_gradients(self, batch: dict[str, Any]) -> Tensor:
        """Run the micro-batches. Gives the figures of `micro_step`, as means over the whole step."""
        ranks = self.trainer.world_size
        # Ranks average their gradients, so this makes the loss the mean over all the step's targets, however split.
        divisor = max(batch["target_count"], 1) / ranks
        if self.decoder.has_other_layers:
            tokens = batch["document_ids"].count_nonzero()
            self._token_divisor.copy_(self._sum_over_ranks(tokens).clamp(min=1) / ranks)  # a graph reads it in place

        parts = []
        micro_batches = list(zip(batch["inputs"], batch["targets"], batch["document_ids"], strict=True))
        for index, micro_batch in enumerate(micro_batches):
            self._place_micro_batch(batch["targets"], index)
            is_last = index == len(micro_batches) - 1
            with self._gradient_sync(is_last):
                parts.append(self._micro_step(*micro_batch, divisor))
            self.table_gradients.keep(is_last)
        self._micro_step = self._next_micro_step
        figures = sum(parts[1:], start=parts[0])
        return figures if ranks == 1 else self._sum_over_ranks(figures / ranks)

    def micro_step(self, inputs: Tensor, targets: Tensor, document_ids: Tensor, divisor: float | Tensor) -> Tensor:
        """Forward and backward of [sequences, seq_len]. Gives its share of the step's loss, z-loss and so on."""
        with self.decoder.reporting() as passes:
            output = self.objective(self.decoder, MicroBatch(inputs, targets, document_ids))

        if not isinstance(divisor, Tensor):  # CUDA would multiply by a number's reciprocal, and miss a share of 1
            divisor = torch.full((), divisor, device=targets.device)
        total, figures = objective_share(output, (targets != IGNORE_INDEX).sum() / divisor)
        if any(passes):
            extra, layer_figures = layers_share(passes, document_ids.count_nonzero() / self._token_divisor)
            total = total + extra
            figures = merged(figures, layer_figures)

        self.manual_backward(total * self.guard.loss_scale if self.guard.scale_loss else total)
        self._figure_names = list(figures)
        return torch.stack(list(figures.values()))

    def _place_micro_batch(self, targets: Tensor, index: int) -> None:
        """A sampled softmax draws by a sequence's place in the whole step. The ranks get the sequences in turn."""
        if not isinstance(self.loss, LinearCrossEntropy):
            return
        if index == 0:
            trainer: Any = self.trainer
            with_padding = targets.shape[:2].numel() * trainer.world_size
            sequences = getattr(trainer.datamodule, "global_batch_size", with_padding)
            self.loss.begin_step(targets, range(self.global_rank, sequences, trainer.world_size))
        self.loss.begin_micro_batch(index)

    def _gradient_sync(self, is_last: bool) -> AbstractContextManager[Any]:
        """DDP waits for the last micro-batch. FSDP2 reduces each, and so never holds whole gradients."""
        strategy = self.trainer.strategy
        if isinstance(strategy, ParallelStrategy) and not is_last:
            return strategy.block_backward_sync()
        return nullcontext()

    def _share_buffers(self) -> None:
        """A layer may update its buffers from its rank's tokens. All go on from rank 0's, which a checkpoint holds."""
        if self.trainer.world_size > 1 and self.decoder.has_other_layers:
            for buffer in self.decoder.buffers():
                dist.broadcast(buffer, src=0)

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        if self.trainer.world_size > 1:
            dist.all_reduce(values)  # Lightning's `reduce` adds a barrier, which makes the host wait
        return values

    def _log_step(self, figures: Tensor, gradient_norm: Tensor) -> None:
        named = zip(self._figure_names, figures.unbind(), strict=False)  # a subclass's `micro_step` may give more
        self.step_metrics = {
            **{f"train/{name}": figure for name, figure in named},
            "lr": torch.tensor(self.optim.lr * self._factor, dtype=torch.float64),  # on the host: a copy would wait
            "grad_norm": gradient_norm,
            "train/skipped_steps": self.guard.skipped,
            "train/skipped_in_a_row": self.guard.skipped_in_a_row,
        }
        if hasattr(self.loss, "step_metrics"):
            self.step_metrics.update(self.loss.step_metrics())
        if self.guard.scale_loss:
            self.step_metrics["train/loss_scale"] = self.guard.loss_scale
        self.log_dict(self.step_metrics)

    def _set_rate(self) -> None:
        """For the coming step, and before it starts, which is when LearningRateMonitor looks."""
        self._factor = self.optim.factor(self.global_step, self.trainer.max_steps)
        self.optimizer.set_rate(self._factor)

    def _reseed(self, step: int) -> None:
        """Random state is a function of (seed, step, rank), so a checkpoint needs none."""
        digest = hashlib.blake2b(f"{self.seed} {step} {self.global_rank}".encode(), digest_size=7).digest()
        seed = int.from_bytes(digest)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would visit every backend and every GPU
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    # Validation

    def on_validation_epoch_start(self) -> None:
        # For each source: the summed cross-entropy in nats, and the number of targets.
        device = "cpu" if self.device.type == "mps" else self.device  # Apple GPUs have no fp64
        self._sums = torch.zeros(len(self.valid_bytes), 2, dtype=torch.float64, device=device)

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        states = self.decoder(batch["inputs"], batch["document_ids"], alone=True)
        logprobs = self.loss.token_logprobs(states, self.decoder.head_weight, batch["targets"])
        device = self._sums.device
        nats = -logprobs.to(device).double().sum(1)
        targets = (batch["targets"].to(device) >= 0).double().sum(1)
        self._sums.index_add_(0, batch["source"].to(device), torch.stack((nats, targets), dim=1))

    def on_validation_epoch_end(self) -> None:
        if self.sharded:
            self.decoder.reshard()  # type: ignore[operator]  # no backward pass has let the head go
        sums = self.trainer.strategy.reduce(self._sums, reduce_op="sum").cpu()
        self.validation_metrics = self._scores("val", sums.sum(0), sum(self.valid_bytes.values()))
        if len(self.valid_bytes) > 1:
            for (name, size), source_sums in zip(self.valid_bytes.items(), sums, strict=True):
                if source_sums[1] > 0:
                    self.validation_metrics |= self._scores(f"val/{name}", source_sums, size)
        if self.trainer.sanity_checking:
            return
        for key, value in self.validation_metrics.items():  # the same on every rank
            self.log(key, torch.tensor(value, dtype=torch.float64), prog_bar=key == "val/loss", batch_size=1)

    def _scores(self, prefix: str, sums: Tensor, size_in_bytes: int) -> dict[str, float]:
        """Bytes are known for whole sources only, so `limit_val_batches` leaves bits per byte out."""
        nats, targets = sums.tolist()
        scores = {f"{prefix}/loss": nats / targets}
        trainer: Any = self.trainer
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        if batches[0] == len(trainer.val_dataloaders) and all(self.valid_bytes.values()):
            scores[f"{prefix}/bits_per_byte"] = nats / math.log(2) / size_in_bytes
        return scores

    # Between steps

    def whole_decoder(self) -> Decoder:
        """One that rank 0 can run alone. Every rank must call this, since shards are gathered for it."""
        if not self.sharded:
            return self.decoder
        # By way of main memory: if the GPU has no room, rank 0 finds that out when no other rank waits for it.
        weights = {name: gather(local(tensor), tensor) for name, tensor in self.decoder.state_dict().items()}
        if not self.trainer.is_global_zero:
            return self.decoder
        whole = plain_decoder(self.decoder.config, weights).to(self.device)
        whole.compute_dtype = self.compute_dtype
        return whole

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["gradient_guard"] = self.guard.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.guard.load_state_dict(checkpoint["gradient_guard"])
