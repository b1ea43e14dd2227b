"""What keeps a run: the trainer, its folder, checkpoint files, metric rows and signals."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)  # a run saves and stops at each
