"""Distillation: the student learns from the next token, and from a frozen teacher's prediction of it.

    p = softmax(teacher's logits / T) and q = softmax(student's logits / T), at each position that has a target
    kl = mean(sum(p * (log p - log q)))
    objective = (1 - weight) * (cross_entropy + coefficient * z_loss) + weight * T^2 * kl

p is 0 on the classes that only pad the vocabulary. T^2 keeps the gradient's size as the temperature changes.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor, nn

from losses.backends.products import add_product
from losses.backends.proof import head_mismatch
from losses.cross_entropy import LinearCrossEntropy
from losses.functional import gradient_boost, scale_gradients
from losses.reference import IGNORE_INDEX
from model.decoder import Decoder
from model.layer import MicroBatch, Output
from model.settings import Positive, Rule, SettingError, Settings

_IMPOSSIBLE = -1e30  # a logit of probability 0. With -inf, p * log p would be NaN


@dataclass(frozen=True)
class DistillConfig(Settings):
    prefix = "loss.distill."

    weight: Annotated[float, Rule("a number from 0 to 1", ge=0, le=1)] = 0.5
    temperature: Positive = 1.0


class Distill(nn.Module):
    """`teacher` has the student's vocabulary, and any width. `loss` computes the cross-entropy and the z-loss."""

    def __init__(self, loss: LinearCrossEntropy, teacher: Decoder, config: DistillConfig | None = None) -> None:
        super().__init__()
        reason = head_mismatch(teacher)
        if reason:
            raise SettingError(f"Distillation is refused, since {reason}.\nSet loss.objective=next_token.")
        self.loss = loss
        self.teacher = teacher.requires_grad_(False).eval()
        self.config = config or DistillConfig()
        self.chunk_kl = chunk_kl
        self.capturable = False  # whether a CUDA graph can hold it, which depends on the teacher's backends
        self.warning = ""  # about the teacher, which the run takes as its own

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str:
        """Put the teacher on the backends that its config names. Returns a line that describes the objective."""
        backends = self.teacher.prepare(device, dtype, strict=False)
        self.capturable = backends.cuda_graph
        compiled = device.type == "cuda" and self.teacher.config.compile
        if compiled:
            self.chunk_kl = torch.compile(chunk_kl, fullgraph=True, dynamic=False)
        kl_backend = "torch (compiled)" if compiled else "torch"
        dtype_name = str(dtype).removeprefix("torch.")
        lines = backends.describe()
        if backends.warning:
            self.warning = f"the teacher is unsound: {lines.pop('warning')}"
        teacher_backends = ", ".join(f"{op} {name}" for op, name in lines.items())
        return (
            f"distill, weight {self.config.weight:g}, temperature {self.config.temperature:g}; "
            f"KL over the whole vocabulary in {dtype_name}, {kl_backend}; teacher's {teacher_backends}"
        )

    def forward(self, decoder: Decoder, batch: MicroBatch) -> Output:
        with torch.no_grad():
            teacher_states = self.teacher(batch.inputs, batch.document_ids, alone=True)
        states = decoder(batch.inputs, batch.document_ids)
        next_token, cross_entropy, z_loss = self.loss(states, decoder.head_weight, batch.targets)

        valid = batch.targets.flatten() != IGNORE_INDEX
        kl_sum = _SummedKL.apply(states.flatten(0, -2), decoder.head_weight, teacher_states.flatten(0, -2), valid, self)
        kl = kl_sum / valid.sum().clamp(min=1)

        weight = self.config.weight
        objective = (1 - weight) * next_token + weight * self.config.temperature**2 * kl
        return Output(objective, metrics={"loss": cross_entropy, "z_loss": z_loss, "kl": kl.detach()})


def chunk_kl(
    logits: Tensor, teacher_logits: Tensor, row_weights: Tensor, temperature: float, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Logits [rows, classes] -> each row's KL, and `row_weights * (q - p)`, which is T times its weighted gradient."""
    wide = row_weights.dtype
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= vocab_size
    log_p = (teacher_logits.to(wide) / temperature).masked_fill(is_padding, _IMPOSSIBLE).log_softmax(1)
    log_q = (logits.to(wide) / temperature).log_softmax(1)
    p = log_p.exp()
    kl = (p * (log_p - log_q)).sum(1)
    gradient = (log_q.exp() - p) * row_weights[:, None]
    return kl, gradient.to(logits.dtype)


class _SummedKL(torch.autograd.Function):
    """The sum over the valid rows. The gradients are made in the forward pass, while each chunk's logits are there."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, teacher_states: Tensor, valid: Tensor, distill: Distill
    ) -> Tensor:
        wide = torch.promote_types(states.dtype, torch.float32)
        boost = gradient_boost(states.dtype)
        row_weights = valid.to(wide) * boost
        head = head.to(states.dtype)
        teacher_head = distill.teacher.head_weight.to(teacher_states.dtype)
        temperature = distill.config.temperature
        vocab_size = distill.teacher.config.vocab_size

        kl = torch.empty_like(row_weights)
        grad_states = states.new_empty(states.shape)
        grad_head = torch.zeros_like(head, dtype=wide)
        for start in range(0, len(states), distill.loss.chunk_rows):
            rows = slice(start, start + distill.loss.chunk_rows)
            logits = states[rows] @ head.T
            teacher_logits = teacher_states[rows] @ teacher_head.T
            kl[rows], grad_logits = distill.chunk_kl(logits, teacher_logits, row_weights[rows], temperature, vocab_size)
            torch.mm(grad_logits, head, out=grad_states[rows])
            add_product(grad_head, grad_logits.T, states[rows])
            del logits, teacher_logits, grad_logits  # or they would exist beside the next chunk's

        ctx.save_for_backward(grad_states, grad_head)
        ctx.divisor = boost * temperature
        return torch.where(valid, kl, 0).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, grad_head = ctx.saved_tensors
        grad_states, grad_head = scale_gradients(grad_states, grad_head, grad / ctx.divisor)
        return grad_states, grad_head, None, None, None
