"""What keeps a run: the trainer, its folder, checkpoint files, metric rows and signals."""

import signal
import sys
import threading

if sys.platform == "win32":  # it has neither these signals nor POSIX locks
    sys.exit("Error: Capstan does not run on Windows itself. Use it inside WSL, which `wsl --install` sets up.")

# A run saves and stops at each. SIGHUP, the closing of a terminal, counts unless `nohup` has switched it off.
# SIGUSR2 is the warning of a time limit that submitit asks SLURM for.
STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
STOP_SIGNALS += (signal.SIGHUP,) * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)

exits_after_the_run = threading.Event()  # set by the command line, and not where a program calls `train`
