"""The POSIX sh with which a Vast instance ends or stops itself, using a key for it alone."""

import shlex

from gpusched.providers.watchdog import watchdog_script
from gpusched.remote import environment

KEY_FILE = '"$HOME/.gpusched/vast-instance"'

_PYTHON_CALL = (
    "import sys, urllib.request as u; _, m, b, url, a = sys.argv; u.urlopen(u.Request(url, "
    "b.encode(), {'Authorization': a, 'Content-Type': 'application/json'}, method=m), timeout=30)"
)
_DELETE, _STOP = "DELETE '{}'", """PUT '{"state": "stopped"}'"""


def self_destruct(base_url: str) -> str:
    return _from_a_login(base_url, _DELETE)


def park(base_url: str) -> str:
    return _from_a_login(base_url, _STOP)


def _from_a_login(base_url: str, request: str) -> str:
    # The only HTTP client may be the image's Python, which a login does not find.
    return _call(base_url, request, environment.load_container(or_first_process=True))


def _call(base_url: str, request: str, preparation: str = "") -> str:
    """One attempt. It always fails: while the machine runs, it is worth another."""
    return f"""(
{preparation}read -r id key <{KEY_FILE} || exit 1
set -- {request} {shlex.quote(base_url)}/api/v0/instances/$id/ "Bearer $key"
json='Content-Type: application/json'
curl -fsS -m 30 -X $1 -d "$2" -H "Authorization: $4" -H "$json" "$3" ||
  wget -qO- -T 30 -t 1 --method=$1 --body-data="$2" --header="Authorization: $4" \\
    --header="$json" "$3" ||
  python3 -c "{_PYTHON_CALL}" "$@"
exit 1
)"""


def onstart(base_url: str, label: str, start_within_s: float) -> str:
    """Keeps the variables and the key, which SSH sessions do not see, and starts the watchdog."""
    return f"""touch "$HOME/.no_auto_tmux"
{environment.SAVE}umask 077
echo "$CONTAINER_ID $CONTAINER_API_KEY" >{KEY_FILE}
{watchdog_script(label, start_within_s, _call(base_url, _DELETE), _call(base_url, _STOP))}"""
