"""What keeps a run: the trainer, its folder, checkpoint files, metric rows and signals."""

import signal
import sys

if sys.platform == "win32":  # it has neither these signals nor POSIX locks
    sys.exit("Error: Capstan does not run on Windows itself. Use it inside WSL, which `wsl --install` sets up.")

# A run saves and stops at each. SIGHUP, the closing of a terminal, counts unless `nohup` has switched it off.
STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOP_SIGNALS += (signal.SIGHUP,) * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
