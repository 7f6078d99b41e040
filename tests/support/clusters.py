"""Real Slurm and Grid Engine clusters, each in namespaces of its own.

The daemons see loopback only, since Grid Engine's have no authentication. Files are shared with
the tests and processes are not, as between a login node and a compute node. `Cluster.bin` holds
the client commands: put it on the PATH of any process, or of a test SSH server.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.needs import lacking, need

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
GPU_COUNT = 2

# The first process of the namespace takes all others with it, and lives as long as our pipe.
HOLDER = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # name look-ups stall while 127.0.0.1 is the only address
hostname localhost
retry() { n=0; until "$@"; do [ $((n += 1)) -lt 600 ]; sleep 0.1; done; }
{ . ./boot.sh; } >boot.log 2>&1 </dev/null
echo ready
read -r _
"""

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=4000 Gres=gpu:a100:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6818
NodeName=n2 NodeHostname=second NodeAddr=127.0.0.2 Port=6820
PartitionName=gpu Nodes=n1 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1 PriorityTier=2
PartitionName=closed Nodes=n1 State=DOWN
PartitionName=short Nodes=n1 MaxTime=60
PartitionName=pair Nodes=n1,n2
"""

SLURM_BOOT = """
mkdir -p state spool/n1 spool/n2
mungekey --create --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" \
    --pid-file "$PWD/munge.pid" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
mknod gpu0 c 1 3
mknod gpu1 c 1 5
echo "Name=gpu Type=a100 Flags=nvidia_gpu_env File=$PWD/gpu[0-1]" >gres.conf
slurmctld
slurmd -N n1
slurmd -N n2
idle() { [ "$(sinfo --noheader --partition pair --format %t)" = idle ]; }
retry idle
"""

GRID_ENGINE_BOOT = r"""
share=/usr/share/gridengine
spool() { /usr/lib/gridengine/spooldefaults "$@"; }
put() { sed -i -E "s|^$2[[:space:]].*|$2 $3|" "$1"; }
mkdir -p default/common spooldb qmaster execd
ln -s /var/lib/gridengine/bin /var/lib/gridengine/lib /var/lib/gridengine/util* .
echo localhost >default/common/act_qmaster
sed "s|/var/spool/gridengine|$PWD|" $share/default-bootstrap >default/common/bootstrap
put default/common/bootstrap admin_user none
sed "s|/var/spool/gridengine|$PWD|" $share/default-configuration >global
put global min_uid 0
put global min_gid 0
put global mailer /bin/true
put global login_shells none
echo "-v PATH=$PATH" >default/common/sge_request
put global load_report_time 00:00:02
put global reporting_params "accounting=true accounting_flush_time=00:00:00"
/usr/lib/gridengine/spoolinit berkeleydb libspoolb "$PWD/spooldb" init
spool configuration global
spool complexes $share/util/resources/centry
spool usersets $share/util/resources/usersets
spool managers root
sge_qmaster
retry qconf -as localhost
qconf -sc >resources
printf '%s\n' 'gpu gpu INT <= YES JOB 0 0' 'gputype gputype RESTRING == YES NO NONE 0' >>resources
qconf -Mc resources
qconf -ssconf >scheduler
put scheduler schedule_interval 0:0:1
put scheduler flush_submit_sec 1
put scheduler flush_finish_sec 1
qconf -Msconf scheduler
printf '%s\n' 'pe_name smp' 'slots 8' 'allocation_rule $pe_slots' 'urgency_slots min' >smp
printf '%s NONE\n' user_lists xuser_lists start_proc_args stop_proc_args >>smp
printf '%s FALSE\n' control_slaves job_is_first_task accounting_summary >>smp
echo 'qsort_args NONE' >>smp
qconf -Ap smp
qconf -sq >queue
put queue qname all.q
put queue hostlist localhost
put queue slots 8
put queue pe_list smp
put queue load_thresholds NONE
qconf -Aq queue
sge_execd
retry qconf -mattr exechost complex_values gpu=2 localhost
qconf -aattr exechost complex_values gputype=a100 localhost
reporting() { ! qselect -qs u; }
retry reporting
"""

# The node's GPUs for Grid Engine, which only counts them. A UUID in the file `busy` is in use.
NVIDIA_SMI = """#!/bin/sh
case $1 in
--query-gpu=index,uuid) printf '%s\\n' '0, GPU-{name}-0' '1, GPU-{name}-1' ;;
--query-compute-apps=gpu_uuid) cat {folder}/busy 2>/dev/null ;;
*) exit 2 ;;
esac
"""


@dataclass(frozen=True)
class Cluster:
    type: str  # as in a pool's settings
    folder: Path

    @property
    def bin(self):
        return self.folder / "clients"

    def env(self):
        """What a worker, or an SSH server that plays the login node, needs in its environment."""
        return {"PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}"}

    def run(self, command, *arguments, script=None):
        """Run a client command, and return its output."""
        argv = [self.bin / command, *arguments]
        done = subprocess.run(argv, input=script, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def calls(self):
        """The name of every client command that has been run, in order."""
        return (self.folder / "calls").read_text().split()


@contextlib.contextmanager
def slurm():
    """Node n1: 8 cores, 4000 MB, two a100. Partition `urgent` preempts `gpu`; `closed` is down.

    Only the partition `pair` has a second node, n2.
    """
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        need(program, package="munge slurmctld slurmd slurm-client")
    with _folder() as folder:
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        env = {"SLURM_CONF": f"{folder}/slurm.conf"}
        clients = ["sbatch", "squeue", "scancel", "scontrol", "sacct", "sinfo"]
        with _running(Cluster("slurm", folder), SLURM_BOOT, env, clients) as cluster:
            yield cluster


@contextlib.contextmanager
def grid_engine():
    """Queue all.q: 8 slots, gpu=2, gputype=a100, and the parallel environment `smp`."""
    for program in ("sge_qmaster", "sge_execd", "qsub"):
        need(program, package="gridengine-master gridengine-exec gridengine-client")
    with _folder() as folder:
        (folder / "tools").mkdir()
        _write_program(
            folder / "tools/nvidia-smi", NVIDIA_SMI.format(folder=folder, name=folder.name)
        )
        env = {
            "SGE_ROOT": str(folder),
            "SGE_CELL": "default",
            "SGE_QMASTER_PORT": "6444",
            "SGE_EXECD_PORT": "6445",
        }
        clients = ["qsub", "qstat", "qdel", "qacct", "qconf", "qmod", "qalter"]
        try:
            with _running(Cluster("sge", folder), GRID_ENGINE_BOOT, env, clients) as cluster:
                yield cluster
        finally:
            for lock in Path("/tmp").glob(f"gpusched-GPU-{folder.name}-*"):
                lock.rmdir()


@contextlib.contextmanager
def _folder():
    # Not tmp_path: socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="cluster-", dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def _write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@contextlib.contextmanager
def _running(cluster, boot, env, clients):
    need("ip", package="iproute2")
    nsenter = need("nsenter", package="util-linux")
    unshare = [need("unshare", package="util-linux"), "--net", "--uts", "--pid", "--mount-proc"]
    unshare.append("--kill-child")
    if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        lacking("test clusters need root, with the right to make namespaces")

    folder = cluster.folder
    (folder / "boot.sh").write_text(boot)
    (folder / "calls").touch()
    with subprocess.Popen(
        [*unshare, "sh", "-c", HOLDER],
        cwd=folder,
        env={"PATH": f"{folder}/tools:{SYSTEM_PATH}", **env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout.readline() == b"ready\n", (folder / "boot.log").read_text()
        cluster.bin.mkdir()
        settings = shlex.join(f"{name}={value}" for name, value in env.items())
        for client in clients:
            _write_program(
                cluster.bin / client,
                f"#!/bin/sh\necho {client} >>{folder}/calls\nexport {settings}\n"
                f'set -- {shutil.which(client, path=SYSTEM_PATH)} "$@"\n'
                '[ -z "$SLURMD_NODENAME" ] || exec "$@"\n'  # a job is inside already
                f'exec {nsenter} --target {holder.pid} --net --uts "$@"\n',
            )
        yield cluster
