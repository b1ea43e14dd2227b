"""The Lightning callbacks of a run: metrics, checkpoints, samples and health."""

from model.aliases import MOVED as MOVED  # lets the modules that moved to capstan/run/ be imported from here
