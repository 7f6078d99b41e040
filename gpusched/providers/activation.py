"""Shell lines that load modules and activate conda or a venv, or else fail the job.

They are kept in a file in the order's folder, so that an order's `Access` follows from its
machine id alone.
"""

from shlex import quote

from gpusched.spec import JobSpec
from gpusched.spec.pools import ClusterPool, SshPool

FILE = "activate.sh"

# Neither SSH commands nor batch jobs read the profile that makes these tools known, and it may
# be written for bash. So look in the usual places, and then ask bash.
_ASK_PROFILE = """\
gpusched_ask_profile() {
    bash -lic "printf %s \\"\\$$1\\" >&3" 3>&1 >/dev/null 2>&1 </dev/null
}
"""

_MODULES = """\
if ! command -v module >/dev/null; then
    gpusched_path=${MODULEPATH:-$(gpusched_ask_profile MODULEPATH)}
    [ -z "$gpusched_path" ] || export MODULEPATH="$gpusched_path"
    gpusched_path=${MODULESHOME:-$(gpusched_ask_profile MODULESHOME)}/init/sh
    if [ -r "$gpusched_path" ]; then . "$gpusched_path"; fi
fi
"""

_CONDA = """\
for gpusched_path in "${CONDA_EXE:-}" "$(command -v conda)" \\
    "$HOME"/miniforge3/bin/conda "$HOME"/miniconda3/bin/conda "$HOME"/anaconda3/bin/conda ''
do [ ! -x "$gpusched_path" ] || break; done
gpusched_path=${gpusched_path:-$(gpusched_ask_profile CONDA_EXE)}
if [ -z "$gpusched_path" ] && [ -x /opt/conda/bin/conda ]; then
    gpusched_path=/opt/conda/bin/conda
fi
gpusched_lines=$("${gpusched_path:-conda}" shell.posix activate %s) && eval "$gpusched_lines" \\
"""

_VENV = """\
for gpusched_path in %s ''
do [ ! -r "$gpusched_path/bin/activate" ] || break; done
[ -n "$gpusched_path" ] && . "$gpusched_path/bin/activate" \\
"""


def activation(spec: JobSpec, pool: SshPool | ClusterPool | None = None) -> str:
    """The job's choice wins over the pool's. Empty when there is nothing to do."""
    job = spec.cluster
    modules = job.modules or (pool.modules if isinstance(pool, ClusterPool) else ())
    chosen = job if job.conda_env or job.venv or pool is None else pool
    steps = []
    if modules:
        steps.append(_MODULES)
        steps += [f"module load {quote(name)} {_or_fail('load module', name)}" for name in modules]
    if name := chosen.conda_env:
        steps.append(_CONDA % _word(name) + _or_fail("activate conda_env", name))
    if name := chosen.venv:
        steps.append(_VENV % _venv_places(name) + _or_fail("find venv", name))
    return "".join([_ASK_PROFILE, *steps]) if steps else ""


def prelude(root: str, label: str) -> str:
    return f". {quote(f'{root}/{label}/{FILE}')} || exit"


def _or_fail(doing: str, name: str) -> str:
    message = quote(f"gpusched: cannot {doing} {name}")
    return f"|| {{ printf '%s\\n' {message} >&2; exit 1; }}\n"


def _word(path: str) -> str:
    return f'"$HOME"/{quote(path[2:])}' if path.startswith("~/") else quote(path)


def _venv_places(name: str) -> str:
    if name.startswith(("/", "~/")):
        return _word(name)
    workon_home = '"${WORKON_HOME:-$(gpusched_ask_profile WORKON_HOME)}"'
    folders = ['"$PWD"', workon_home, '"$HOME/.virtualenvs"', '"$HOME"']
    return " ".join(f"{folder}/{quote(name)}" for folder in folders)
