"""Start Python programs as real processes that have PyTorch and Lightning imported already.

A fresh interpreter spends about ten seconds on those imports. One server pays for them once in a test session, and
forks a process for each request. It imports nothing of Capstan's, so each program loads the source as it always does.

A program that starts others (ranks, the jobs of a sweep) needs them as its own children. So before it begins it forks
a few idle spares, and `subprocess.Popen` hands a Python command to one of those.
"""

import atexit
import importlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Client, Listener
from pathlib import Path

from filelock import FileLock

FOLDER = "CAPSTAN_TEST_FORKS"  # names the session's folder for the server's socket; tests/conftest.py sets it
# Not wandb: importing it makes a temporary folder, which the first process to end would remove.
PRELOAD = "torch._dynamo lightning.pytorch hydra matplotlib.figure matplotlib.backends.backend_agg rich.progress"
SPARES = 4


class Forked:
    """As much of `subprocess.Popen` as its users need. `ended()` gives the wait status, or None while it runs."""

    def __init__(self, pid, ended):
        self.pid, self._ended, self.returncode, self._lock = pid, ended, None, threading.Lock()
        self.stdout = self.stderr = None

    def poll(self):
        with self._lock:
            if self.returncode is None and (status := self._ended()) is not None:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start(command, log, env, cwd, fresh=False):
    """Run `command` as the leader of a new session, with its output in the file `log`."""
    if fresh or command[0] != sys.executable or FOLDER not in os.environ:
        with Path(log).open("ab") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            return subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True, **streams)
    address = Path(os.environ[FOLDER], "socket")
    with FileLock(address.with_name("lock")):
        if not address.exists():
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, address], env=os.environ | {"OMP_NUM_THREADS": "1"}, **streams
            )
            while not address.exists():
                assert server.poll() is None, "the fork server did not start"
                time.sleep(0.05)
            server.returncode = 0  # it ends with the session, and nobody waits for it
    Path(log).touch()
    connection = Client(str(address))
    connection.send((list(map(str, command)), env, str(cwd), False, str(log)))
    return Forked(connection.recv(), lambda: connection.recv() if connection.poll() else None)


def preload():
    import hydra
    from omegaconf import OmegaConf

    for name in PRELOAD.split():
        importlib.import_module(name)
    tests = Path(__file__).parent
    quick = runpy.run_path(str(tests / "quick_python.py"))  # the checkout stays off this process's path
    quick["build_each_config_once"]()
    for folder in (tests.with_name("configs"), Path(hydra.__file__).with_name("conf")):
        for path in folder.rglob("*.yaml"):
            with path.open(encoding="utf-8") as file:
                OmegaConf.load(file)
    quick["collect_less_often"]()


def serve(address):
    preload()
    staging = address.with_name("starting")
    listener = Listener(str(staging), backlog=16)
    staging.rename(address)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    parent = os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: (address.exists() and os.getppid() == parent) or leave(address))
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    while True:
        with listener.accept() as connection:
            if os.fork():
                continue
            for number in (signal.SIGCHLD, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            request = connection.recv()
            if not (pid := os.fork()):
                os.setsid()
                connection.send(os.getpid())
                become(*request)
            with suppress(OSError):
                connection.send(os.waitpid(pid, 0)[1])
            os._exit(0)


def leave(address):
    address.unlink(missing_ok=True)
    os._exit(0)


def become(command, env, cwd, new_session=False, log=None):
    """Turn this process into `command`, and end as the interpreter would."""
    if new_session:
        os.setsid()
    if log:
        file = os.open(log, os.O_RDWR | os.O_APPEND | os.O_NOCTTY)
        for stream in (0, 1, 2) if os.isatty(file) else (1, 2):
            os.dup2(file, stream)
        os.close(file)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    ranks = importlib.import_module("lightning.fabric.utilities.rank_zero")
    ranks.rank_zero_only.rank = ranks._get_rank() or 0  # read from the environment at import
    keep_spares()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments, code = [word for word in command[1:] if word != "-u"], 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path.insert(0, cwd)
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        traceback.print_exc()
        code = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def keep_spares():
    spares = []
    for _ in range(SPARES):
        theirs, ours = Pipe(duplex=False)
        if not (pid := os.fork()):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            for pipe in (ours, *(pipe for _, pipe in spares)):
                pipe.close()
            try:
                request = theirs.recv()
            except EOFError:
                os._exit(0)
            become(*request)
        theirs.close()
        spares.append((pid, ours))

    class Popen(subprocess.Popen):
        def __new__(cls, args, *more, env=None, cwd=None, start_new_session=False, **options):
            if not spares or args[0] != sys.executable or more or any(options.values()):
                return super().__new__(cls)
            pid, pipe = spares.pop()
            pipe.send((list(args), dict(env or os.environ), str(cwd or Path.cwd()), start_new_session))
            return Forked(pid, lambda: ended[1] if (ended := os.waitpid(pid, os.WNOHANG))[0] else None)

    subprocess.Popen = Popen


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
