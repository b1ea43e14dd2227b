"""The Lightning callbacks of a run: metrics, checkpoints, samples and health."""

from capstan.moved import MOVED as MOVED
