"""Small programs that make a folder look like the GPU machine that was rented."""

import shlex
import shutil
from pathlib import Path

from gpusched.sandbox.records import Host, Rental

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LEAST_CAPABILITY = 7.5  # that the default image has kernels for

NVIDIA_SMI = """\
fields=index,name,memory.total,memory.used,utilization.gpu
for argument; do
  case $argument in --query-gpu=*) fields=${argument#*=} ;; --query-*) exit 0 ;; esac
done
[ "$count" -gt 0 ] || { echo "No devices were found"; exit 6; }
IFS=', '
index=0
while [ "$index" -lt "$count" ]; do
  row=
  for field in $fields; do
    case $field in
      index) value=$index ;;
      uuid) value=GPU-0000000$index ;;
      name) value=$name ;;
      memory.total) value=$total ;;
      memory.used) value=$used ;;
      utilization.gpu) value=$load ;;
      compute_cap) value=$capability ;;
      driver_version) value=570.133.07 ;;
      *) echo "Field \\"$field\\" is not a valid field to query."; exit 2 ;;
    esac
    row=${row:+$row, }$value
  done
  printf '%s\\n' "$row"
  index=$((index + 1))
done
"""

PYTHON = """\
if [ "${1-}" = -c ]; then
  case ${2-} in
    *cuInit*) echo "$cuda"; exit 0 ;;
    *"torch.ones(8, 8, device='cuda')"*)
      [ "$computes" = False ] || { echo "sum 512.0"; exit 0; }
      echo "RuntimeError: CUDA error: no kernel image is available for execution on the device" >&2
      exit 1 ;;
  esac
fi
exec "$python" "$@"
"""

DF = """\
[ "${1-}" = -Pk ] || exec "$df" "$@"
echo "Filesystem 1024-blocks Used Available Capacity Mounted on"
echo "overlay $blocks 0 $blocks 0% /"
"""

GETCONF = """\
[ "$*" = _NPROCESSORS_ONLN ] || exec "$getconf" "$@"
echo "$cpus"
"""

SED = """\
case $* in
  "-n /MemTotal/p /proc/meminfo") echo "MemTotal: $kilobytes kB" ;;
  " /sys/fs/cgroup/"*) ;;
  *) exec "$sed" "$@" ;;
esac
"""

OD = """\
for argument; do
  shift
  [ "$argument" != /proc/1/environ ] || argument=$environ
  set -- "$@" "$argument"
done
exec "$od" "$@"
"""


def write_shims(folder: Path, rental: Rental, first_environ: Path) -> None:
    """`first_environ` stands for /proc/1/environ, which is not this computer's to give."""
    host = rental.host
    total_mib = round(host.vram_gb * 1024)
    write_program(
        folder / "nvidia-smi",
        NVIDIA_SMI,
        count=_gpu_count(host),
        name=host.real_gpu or host.gpu,
        total=total_mib,
        used=total_mib * 9 // 10 if host.gpu_busy else 1,
        load=100 if host.gpu_busy else 0,
        capability=host.compute_capability,
    )
    disk_gb = rental.disk_gb if host.real_disk_gb is None else host.real_disk_gb
    write_program(folder / "df", DF, blocks=round(disk_gb * 1024**2), df=_real("df"))
    write_program(folder / "getconf", GETCONF, cpus=host.cpus, getconf=_real("getconf"))
    write_program(folder / "sed", SED, kilobytes=round(host.memory_gb * 1024**2), sed=_real("sed"))
    passwd = f"{rental.user}:x:0:0::{folder.parent}/home:/bin/sh"
    write_program(folder / "getent", 'echo "$passwd"\n', passwd=passwd)
    write_program(folder / "od", OD, environ=first_environ, od=_real("od"))


def write_python(path: Path, interpreter: Path, host: Host) -> None:
    """Answers the probe's and the doctor's use of CUDA, and leaves all else to `interpreter`."""
    count = _gpu_count(host)
    broken = host.cuda_broken or not count
    cuda = "cuda failed cuInit returned 999" if broken else f"cuda ok {count} {host.cuda}"
    computes = not (broken or host.kernels_fail or host.compute_capability < LEAST_CAPABILITY)
    write_program(path, PYTHON, cuda=cuda, computes=computes, python=interpreter)


def _gpu_count(host: Host) -> int:
    return host.gpu_count if host.real_gpu_count is None else host.real_gpu_count


def _real(program: str) -> str | None:
    return shutil.which(program, path=SYSTEM_PATH)


def write_program(path: Path, script: str, **values: object) -> None:
    # The prefix keeps a shim from overwriting a job's own exported variable of the same name.
    for name in values:
        script = script.replace(f"${name}", f"$_shim_{name}")
    settings = "".join(f"_shim_{name}={shlex.quote(str(v))}\n" for name, v in values.items())
    path.write_text(f"#!/bin/sh\n{settings}{script}", encoding="utf-8")
    path.chmod(0o755)
