"""Sort a decoder's weights by how they are trained."""

from torch import Tensor, nn

from model.attention.value_embedding import ValueEmbedding
from model.decoder import Decoder
from model.linear import Linear

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def lookup_tables(decoder: Decoder) -> set[Tensor]:
    """The weights of all embeddings, and the head's."""
    embeddings = {module.weight for module in decoder.modules() if isinstance(module, nn.Embedding)}
    return embeddings | {decoder.head_weight}


def value_tables(decoder: Decoder) -> list[Tensor]:
    """The tables of the value embeddings, unless they are frozen."""
    tables = [module.table.weight for module in decoder.modules() if isinstance(module, ValueEmbedding)]
    return [table for table in tables if table.requires_grad]


def sparse_tables(decoder: Decoder, step_tokens: int, sharded: bool) -> list[Tensor]:
    """Those of them whose gradient `optim.sparse_tables` keeps by token, in a step of that many tokens on all ranks.

    That takes 2 bytes a token and channel in half precision, and a dense gradient takes 4 a row and channel.
    """
    if sharded:
        return []
    return [table for table in value_tables(decoder) if step_tokens <= 2 * len(table)]


def muon_weights(decoder: Decoder) -> list[Tensor]:
    """What `optim.name=muon` gives to Muon: the blocks' matrices, and their stacks of matrices [count, out, in].

    Frozen weights, lookup tables and the kernels of convolutions are left out. `decoder` may be on `meta`.
    """
    left_out = lookup_tables(decoder)
    for module in decoder.modules():
        if isinstance(module, _CONVOLUTIONS):
            left_out.update(module.parameters())
    trained = [weight for weight in decoder.blocks.parameters() if weight.requires_grad]
    return [weight for weight in trained if _holds_matrices(weight) and weight not in left_out]


def _holds_matrices(weight: Tensor) -> bool:
    """A depthwise kernel [channels, 1, taps] is a stack of vectors, and so is a bias [experts, 1, out]."""
    if weight.ndim == 3:
        return min(weight.shape[1:]) > 1
    return weight.ndim == 2


def matrix_parts(decoder: Decoder) -> dict[Tensor, int]:
    """For `optim.split_matrices`: how many equal matrices a weight's rows hold, one above another.

    A `Linear` has `parts`. Any other module may say so by its weights' names: `weight_parts = {"gate_up": 2}`.
    """
    parts: dict[Tensor, int] = {}
    for module in decoder.modules():
        if isinstance(module, Linear):
            parts[module.weight] = module.parts
        for name, count in getattr(module, "weight_parts", {}).items():
            parts[getattr(module, name)] = count
    return parts
