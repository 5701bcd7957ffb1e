"""A real SLURM with one node, on loopback. A job in its partition `high` pre-empts those in the default one."""

import getpass
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

CONFIG = """
ClusterName=tiny
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime={grace}
PartitionName=high Nodes=ALL PriorityTier=2
"""


def is_installed():
    return all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))) and os.geteuid() == 0


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.5)


@contextmanager
def _daemon(command, folder, environment):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            for own in (*psutil.Process(process.pid).children(recursive=True), process):
                own.kill()
        process.wait()


@contextmanager
def running(folder, ports, environment, grace=120):
    """Gives a function that runs one of SLURM's commands, and returns what it prints."""
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, user=getpass.getuser(), grace=grace))
    (folder / "munge.key").write_bytes(os.urandom(64))
    environment = environment | {"SLURM_CONF": str(folder / "slurm.conf")}
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]

    def command(*words):
        done = subprocess.run([*map(str, words)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    with ExitStack() as daemons:
        daemons.enter_context(
            _daemon(["munged", "-Ff", f"--socket={folder}/munge.socket", *munge], folder, environment)
        )
        wait_until((folder / "munge.socket").exists, 30)
        daemons.enter_context(_daemon(["slurmctld", "-D"], folder, environment))
        daemons.enter_context(_daemon(["slurmd", "-D", "-N", "localhost"], folder, environment))
        wait_until(lambda: command("sinfo", "--noheader", "--format=%T") == "idle", 60)
        try:
            yield command
        finally:
            command("scancel", "--me")
            wait_until(lambda: not command("squeue", "--noheader"), 90)
