"""A private Slurm cluster of one node, whose key, state and logs are in one folder."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

CONFIG = """\
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=131072 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.env = folder, {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, env=None, cwd=None):
        env = os.environ | {"OMP_NUM_THREADS": "1"} | self.env | (env or {})
        done = subprocess.run(list(map(str, command)), env=env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, job):
        words = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_until(self, condition, explain=lambda: ""):
        deadline = time.monotonic() + 400
        while not condition():
            logs = "\n".join(path.read_text()[-2000:] for path in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, f"{explain()}\n{logs}"
            time.sleep(0.3)


@contextmanager
def private_cluster(folder):
    """The node has two GPUs in name only, so that jobs can ask for them. A requeued job waits `cred_expire` seconds."""
    cluster = Cluster(folder)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    cluster.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | cluster.env, stderr=log))
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        cluster.wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        cluster.wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%T") == "idle")
        yield cluster
