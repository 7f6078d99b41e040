"""The POSIX sh with which a Vast instance ends itself, using a key that is good for it alone."""

import shlex

from gpusched.providers.watchdog import watchdog_script
from gpusched.remote import environment

KEY_FILE = '"$HOME/.gpusched/vast-instance"'

_PYTHON_DELETE = (
    "import sys, urllib.request as u; u.urlopen(u.Request(sys.argv[1], method='DELETE', "
    "headers={'Authorization': 'Bearer ' + sys.argv[2]}), timeout=30)"
)


def self_destruct(base_url: str) -> str:
    """One attempt. It always fails: while the machine lives, it is worth another."""
    # The only HTTP client may be the image's Python, which a login does not find.
    return _delete(base_url, environment.load_container(or_first_process=True))


def _delete(base_url: str, preparation: str = "") -> str:
    return f"""(
{preparation}read -r id key <{KEY_FILE} || exit 1
url={shlex.quote(base_url)}/api/v0/instances/$id/
curl -fsS -m 30 -X DELETE -H "Authorization: Bearer $key" "$url" ||
  wget -qO- -T 30 -t 1 --method=DELETE --header="Authorization: Bearer $key" "$url" ||
  python3 -c "{_PYTHON_DELETE}" "$url" "$key"
exit 1
)"""


def onstart(base_url: str, label: str, start_within_s: float) -> str:
    """Keeps the variables and the key, which SSH sessions do not see, and starts the watchdog."""
    return f"""touch "$HOME/.no_auto_tmux"
{environment.SAVE}umask 077
echo "$CONTAINER_ID $CONTAINER_API_KEY" >{KEY_FILE}
{watchdog_script(label, start_within_s, _delete(base_url))}"""
