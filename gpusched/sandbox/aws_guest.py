"""What cloud-init, `poweroff` and the metadata service do on an EC2 instance.

A boot script finds no program but `sleep` and `rm`. Its `curl` is a shell function that opens no
connection, and its `poweroff` reaches only the sandbox.
"""

import base64
import shlex
import sys
from typing import NamedTuple

import yaml

from gpusched.sandbox.gcp import POST

MOST_USER_DATA_BYTES = 16384
PER_BOOT = "/var/lib/cloud/scripts/per-boot/"
POWER_OFF_PATH = "/aws-guest/poweroff"
_STAND_INS = """\
PATH=/dev/null
sleep() { /bin/sleep "$1"; }
rm() { /bin/rm "$@"; }
curl() {
  case $* in
    *PUT*token-ttl-seconds:*/latest/api/token) echo imds-token ;;
    *"metadata-token: imds-token "*/latest/meta-data/spot/instance-action)
      [ -e "$NOTICE_FILE" ] && echo '{"action": "terminate"}' || return 22 ;;
    *) return 22 ;;
  esac
}
"""


class Guest(NamedTuple):
    user: str = "ubuntu"
    ssh_keys: tuple[str, ...] = ()
    script: str = ""


def set_up(user_data: str, url: str) -> Guest:
    """Raises ValueError for user data that EC2 would refuse."""
    text = base64.b64decode(user_data, validate=True)
    if len(text) > MOST_USER_DATA_BYTES:
        raise ValueError("User data is limited to 16384 bytes")
    if not text.startswith(b"#cloud-config\n"):
        return Guest()
    config = yaml.safe_load(text)
    login = next(each for each in config["users"] if each != "default")
    script = "".join(
        file["content"].replace(f"/home/{login['name']}/", '"$HOME"/')
        for file in config.get("write_files", [])
        if file["path"].startswith(PER_BOOT) and int(file.get("permissions", "0644"), 8) & 0o100
    )
    call = shlex.join([sys.executable, "-Ic", POST, url + POWER_OFF_PATH])
    confined = f"{_STAND_INS}poweroff() {{ {call}; }}\n{script}"
    return Guest(login["name"], tuple(login["ssh_authorized_keys"]), confined)
