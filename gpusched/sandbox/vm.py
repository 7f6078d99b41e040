"""What a rented virtual machine has and a rented container lacks: sudo, Docker and several disks.

The `docker` here pulls nothing and isolates nothing. It checks its arguments, and gives a command
an image's variables. A host's `extra["docker"]` names a program to use instead, such as a real one.
"""

from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote
from shutil import which

from gpusched.placement.images import is_vm
from gpusched.sandbox.processes import MARKER
from gpusched.sandbox.records import Rental
from gpusched.sandbox.shims import SYSTEM_PATH, write_program

SEVERAL_DISKS_FROM_GB = 400
MOST_ROOT_DISK_GB = 128

SUDO = """\
[ "${1-}" != -n ] || shift
SUDO_USER=$USER exec "$@"
"""

NEEDS_SUDO = """\
[ -n "${SUDO_USER-}" ] || {
  echo "permission denied while trying to connect to the Docker daemon socket" >&2
  exit 1
}
"""

DOCKER = """\
refuse() { echo "Error response from daemon: $1" >&2; exit 1; }
[ "$1" != --config ] || shift 2
verb=$1
shift
case $verb in
  version | logs) ;;
  login) cat >/dev/null ;;
  pull)
    for image; do :; done
    case $image in *:missing) refuse "manifest for $image not found: manifest unknown" ;; esac
    echo "$image" >"$machine/image"
    ;;
  run)
    case " $* " in *" $(cat "$machine/image") "*) ;; *) refuse "No such image" ;; esac
    case " $* " in *" --restart "*) : >"$machine/restarts" ;; esac
    : >"$machine/created" >"$machine/running"
    ;;
  start)
    [ -e "$machine/created" ] || refuse "No such container: $1"
    : >"$machine/running"
    ;;
  exec)
    case $1 in -*) shift ;; esac
    [ -e "$machine/running" ] || refuse "container $1 is not running"
    shift
    in_image "$@"
    ;;
  *) echo "the sandbox's docker cannot $verb" >&2; exit 1 ;;
esac
"""

DF = """\
[ "${1-}" = -Pk ] || exec "$real_df" "$@"
root="/dev/vda1 $root_blocks 0 $root_blocks 0% /"
data="/dev/vdb $data_blocks 0 $data_blocks 0% $data_mount"
echo "Filesystem 1024-blocks Used Available Capacity Mounted on"
if [ $# = 1 ]; then
  printf '%s\\n' "tmpfs $((2 * $data_blocks)) 0 $((2 * $data_blocks)) 0% /dev/shm" "$root" "$data"
else
  case $(cd "$2" && pwd -P)/ in "$data_mount"/*) echo "$data" ;; *) echo "$root" ;; esac
fi
"""


def equip(folder: Path, rental: Rental, image_env: Mapping[str, str]) -> None:
    """At each boot, add a virtual machine's programs to `folder`/bin. Other rentals get nothing.

    `image_env` is what a command in the job's image sees, with its PATH.
    """
    if not is_vm(rental.market):
        return
    write_program(folder / "bin/sudo", SUDO)
    _add_docker(folder, rental, image_env)
    if rental.market == "shadeform":
        _add_data_disk(folder, rental)


def _add_docker(folder: Path, rental: Rental, image_env: Mapping[str, str]) -> None:
    state = folder / "docker"
    state.mkdir(exist_ok=True)
    if not (state / "restarts").exists():
        (state / "running").unlink(missing_ok=True)
    given = join(f"{name}={value}" for name, value in image_env.items())
    kept = " ".join(f'{name}="${name}"' for name in ("HOME", "TMPDIR", MARKER))
    script = f'in_image() {{ exec env -i {given} {kept} "$@"; }}\n{DOCKER}'
    if program := rental.host.extra.get("docker"):
        script = f'exec {quote(str(program))} "$@"\n'
    write_program(folder / "bin/docker", NEEDS_SUDO + script, machine=state)


def _add_data_disk(folder: Path, rental: Rental) -> None:
    """Most of a large machine's advertised storage is on a second disk."""
    total_gb = rental.disk_gb if rental.host.real_disk_gb is None else rental.host.real_disk_gb
    root_gb = total_gb if total_gb < SEVERAL_DISKS_FROM_GB else min(total_gb / 8, MOST_ROOT_DISK_GB)
    (folder / "ephemeral").mkdir(exist_ok=True)
    write_program(
        folder / "bin/df",
        DF,
        real_df=which("df", path=SYSTEM_PATH),
        root_blocks=round(root_gb * 1024**2),
        data_blocks=round((total_gb - root_gb) * 1024**2),
        data_mount=folder / "ephemeral",
    )
