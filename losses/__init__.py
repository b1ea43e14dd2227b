"""The head and its loss as one op, so that the logits of a whole batch never exist at once."""

import capstan.moved  # noqa: F401
from losses.cross_entropy import LinearCrossEntropy
from losses.functional import linear_cross_entropy, linear_token_logprobs
from losses.reference import IGNORE_INDEX, reference_cross_entropy, reference_token_logprobs

__all__ = [
    "IGNORE_INDEX",
    "LinearCrossEntropy",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "reference_cross_entropy",
    "reference_token_logprobs",
]
