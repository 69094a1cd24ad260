"""A real one-node Slurm on loopback, with its own key, ports and state, and no accounting."""

import contextlib
import getpass
import ipaddress
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/bin", "/sbin", "/bin"])
CONFIG = """
ClusterName=popcorn
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=node Default=YES State=UP
"""


def wait_for(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _as_localhost():
    """A daemon listens where the host's name points, so under any other name it gets a name of its own."""
    with contextlib.suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())) == ipaddress.ip_address("127.0.0.1"):
            return []
    return ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]


@contextlib.contextmanager
def running():
    """Yields the variables that point Slurm's commands at it."""
    with contextlib.ExitStack() as stack:
        # A socket's path must be short, which a test's own folder is not.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        for name in ("state", "spool"):
            (home / name).mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        ports = _free_ports()
        (home / "slurm.conf").write_text(CONFIG.format(home=home, ports=ports, user=getpass.getuser()))
        variables = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": PATH}
        log, daemons = stack.enter_context((home / "daemons.log").open("w")), []

        def start(*command):
            daemons.append(daemon := subprocess.Popen(command, env=variables, cwd=home, stdout=log, stderr=log))
            stack.callback(_stop, daemon)

        def ask(*command):
            assert all(daemon.poll() is None for daemon in daemons), Path(log.name).read_text()
            return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300).stdout.strip()

        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_for(lambda: ask("true") or (home / "munge.socket").exists(), "munged")
        start(*_as_localhost(), "slurmctld", "-D")
        start(*_as_localhost(), "slurmd", "-D", "-N", "node")
        wait_for(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", "the node")
        for port in ports:
            assert _listening_at(port) == {"0100007F"}, "Slurm must listen on loopback only"
        try:
            yield variables
        finally:
            ask("scancel", f"--user={os.getuid()}", "--full", "--signal=KILL")
            wait_for(lambda: not ask("squeue", "--noheader"), "the jobs to end")


def _listening_at(port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {row[1][:8] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(30)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
