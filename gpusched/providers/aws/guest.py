"""What cloud-init sets up on a machine: our login, and a script that runs at every boot."""

import json
import math

from gpusched.providers.base import Purchase
from gpusched.remote.access import PREEMPTION_NOTICE, Access, order_file

USER = "gpusched"
HOME = f"/home/{USER}"
POWER_OFF = f"{Access.root}/power-off"
# The machine holds no credentials. Powering off stops or ends it, as was chosen at its launch.
SELF_DESTRUCT = f'touch "$HOME/{POWER_OFF}"'
METADATA = "http://169.254.169.254/latest"

# The file is written again and again, since its folder may not exist yet.
_WATCH_FOR_NOTICE = f"""\
ask() {{ curl --silent --fail --noproxy '*' --max-time 2 "$@"; }}
(while sleep 5; do
  token=$(ask -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' {METADATA}/api/token) &&
    ask -H "X-aws-ec2-metadata-token: $token" {METADATA}/meta-data/spot/instance-action &&
    true >{HOME}/{Access.root}/{PREEMPTION_NOTICE}
done) &
"""


def boot_script(purchase: Purchase) -> str:
    """Runs as root. Powers off when asked to, when no runner is armed in time, and at the limit."""
    armed = order_file(purchase.label, "armed", HOME)
    script = f"""\
#!/bin/sh
exec </dev/null >/dev/null 2>&1
trap '' HUP
rm -f {armed} {HOME}/{POWER_OFF}
end() {{ until poweroff; do sleep 15; done; }}
(left={math.ceil(purchase.start_within_s)}
until [ -e {HOME}/{POWER_OFF} ]; do
  [ "$left" -gt 0 ] || [ -e {armed} ] || break
  sleep 1
  left=$((left - 1))
done
end) &
"""
    if purchase.end_within_s is not None:  # EC2 has no timer of its own
        script += f"(sleep {math.ceil(purchase.end_within_s)} && end) &\n"
    return script + (_WATCH_FOR_NOTICE if purchase.offer.kind == "spot" else "")


def user_data(purchase: Purchase) -> str:
    """A plain script would run only at the first boot, and not after parking."""
    login = {
        "name": USER,
        "shell": "/bin/bash",
        "sudo": "ALL=(ALL) NOPASSWD:ALL",
        "ssh_authorized_keys": [purchase.public_key.strip()],
    }
    script = {
        "path": "/var/lib/cloud/scripts/per-boot/gpusched.sh",
        "permissions": "0755",
        "content": boot_script(purchase),
    }
    return "#cloud-config\n" + json.dumps({"users": ["default", login], "write_files": [script]})
