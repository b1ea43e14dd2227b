"""What a run minimises. An objective is a module that turns the decoder and a micro-batch into an `Output`.

Its `value`, `losses` and `metrics` are means over the micro-batch's valid targets. `metrics["loss"]` is `train/loss`.
"""

from torch import nn

from losses.cross_entropy import LinearCrossEntropy
from model.decoder import Decoder
from model.layer import MicroBatch, Output


class NextToken(nn.Module):
    """The default: the cross-entropy of the next token, plus the z-loss."""

    capturable = True  # it never waits for the GPU, so a CUDA graph can hold it

    def __init__(self, loss: LinearCrossEntropy) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, decoder: Decoder, batch: MicroBatch) -> Output:
        states = decoder(batch.inputs, batch.document_ids)
        objective, cross_entropy, z_loss = self.loss(states, decoder.head_weight, batch.targets)
        return Output(objective, metrics={"loss": cross_entropy, "z_loss": z_loss})
