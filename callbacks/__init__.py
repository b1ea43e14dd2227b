"""The Lightning callbacks of a run: metrics, checkpoints, samples and health."""

import model.aliases  # noqa: F401  (the modules that moved from here to capstan/run/)
