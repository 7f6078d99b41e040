"""The variables of a rented container, which sshd gives to no login.

A start script saves them. Clore takes no such script, and Vast's may run after the first login, so
those of the container's first process serve as well.
"""

from gpusched.remote.access import Access, order_file
from gpusched.remote.scripts import sh_source

SAVED = f'"$HOME"/{Access.root}/environment'
FIRST_PROCESS = "/proc/1/environ"
_LOGIN_HOME = '"$(getent passwd "$(id -u)" | cut -d: -f6)"'
# What providers add to a container to end it or to log in to it.
CREDENTIALS = (
    "CONTAINER_API_KEY",
    "RUNPOD_API_KEY",
    "SSH_PASSWORD",
    "WEB_PASSWORD",
    "JUPYTER_PASSWORD",
    "JUPYTER_TOKEN",
    "OPEN_BUTTON_TOKEN",
)

# For the top of a start script, before it changes any variable.
SAVE = f"""\
(umask 077 && mkdir -p "$HOME"/{Access.root} &&
  {{ env -0 || cat /proc/self/environ; }} >{SAVED}.new && mv {SAVED}.new {SAVED})
"""


def watchdog_words(label: str, name: str = "armed") -> tuple[str, str]:
    """For a start script: a command that removes one of the runner's files, and a test for it.

    The script has the image's HOME, and the runner that of its login, which may be another.
    """
    own, logins = order_file(label, name), order_file(label, name, _LOGIN_HOME)
    return f"rm -f {own} {logins}", f"{{ [ -e {own} ] || [ -e {logins} ]; }}"


def load_container(*, or_first_process: bool) -> str:
    """Shell lines that export the container's variables, credentials included, or else fail."""
    fallback = f" || gpusched_import {FIRST_PROCESS}" if or_first_process else ""
    return f"{sh_source('environment')}{{ [ -e {SAVED} ] && gpusched_import {SAVED}; }}{fallback}\n"


def load_image(access: Access) -> str:
    """Shell lines that give a login on a rental what `docker run` of its image would have."""
    if not access.is_rental_login:
        return ""
    warning = "gpusched: the image's variables cannot be read on this machine; set PATH in env"
    missing = f'[ $? = 0 ] || echo "{warning}" >&2\n' if access.in_image else ""
    forget = f"unset {' '.join(CREDENTIALS)} SSH_CLIENT SSH_CONNECTION\n"
    return load_container(or_first_process=access.in_image) + missing + forget
