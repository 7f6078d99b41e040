"""The shell that runs inside a pod."""

import base64
import math
import shlex

from gpusched.remote import environment

# Stock images often have Python and no curl. Either way the key stays out of argv.
_PYTHON_CALL = (
    "import os,sys,urllib.request as u;m,a,b=sys.argv[1:];"
    "u.urlopen(u.Request(a,b.encode() or None,{'Content-Type':'application/json',"
    "'User-Agent':'gpusched','Authorization':'Bearer '+os.environ['RUNPOD_API_KEY']},"
    "method=m),timeout=30)"
)

_SSHD = """\
PATH="$PATH:/usr/sbin"
command -v sshd || {
  apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y openssh-server curl
} || apk add openssh-server curl || dnf install -y openssh-server || yum install -y openssh-server
mkdir -p /run/sshd
umask 077
mkdir -p "$HOME/.ssh"
cd "$HOME/.ssh"
printf '%s\\n' "$PUBLIC_KEY" > authorized_keys
umask 022
[ -e host_key ] || ssh-keygen -q -t ed25519 -N '' -f host_key
"$(command -v sshd)" -D -e -f /dev/null -h "$PWD/host_key" \\
  -o AuthorizedKeysFile="$PWD/authorized_keys" -o StrictModes=no \\
  -o PasswordAuthentication=no -o ChallengeResponseAuthentication=no
"""


def self_destruct(url: str) -> str:
    """For a login. On a pod that saved no variables, sshd has passed them on."""
    loading = environment.load_container(or_first_process=True)
    return f'[ -n "${{RUNPOD_POD_ID:-}}" ] || {{\n{loading}}}\n{_end_pod(url)}'


def _end_pod(url: str) -> str:
    """Which of these three calls the pod's own key may make is undocumented, so try each."""
    return f"""\
runpod() {{
  set -- "$1" {shlex.quote(url)}"$2" "$3"
  if command -v curl >/dev/null; then
    printf 'Authorization: Bearer %s\\n' "$RUNPOD_API_KEY" |
      curl -fsS -m 30 -H @- -H 'Content-Type: application/json' -X "$1" -d "$3" "$2"
  else
    python3 -c {shlex.quote(_PYTHON_CALL)} "$@"
  fi
}}
[ -n "${{RUNPOD_POD_ID:-}}" ] && {{
  runpod DELETE "/v2/pods/$RUNPOD_POD_ID" '' ||
  runpod POST "/v2/pods/$RUNPOD_POD_ID/action" '{{"action":"stop"}}' ||
  runpod POST /graphql \\
    '{{"query":"mutation{{podTerminate(input:{{podId:\\"'"$RUNPOD_POD_ID"'\\"}})}}"}}'
}}
"""


def start_command(url: str, label: str, start_within_s: float) -> str:
    """Start sshd in any image, and end the pod if no runner is armed in time."""
    disarm, is_armed = environment.watchdog_words(label)
    watchdog = (
        f"({disarm}; sleep {math.ceil(start_within_s)}\n"
        f"until {is_armed}; do\n"
        f"{_end_pod(url)}sleep 60; done) &\n"
    )
    # A start command that exits is restarted, which would reset the watchdog: hence the wait.
    script = f"{environment.SAVE}{watchdog}{_SSHD}wait\n"
    # Base64 survives however Runpod splits the string into words.
    return f"sh -c 'eval \"$(echo {base64.b64encode(script.encode()).decode()} | base64 -d)\"'"
