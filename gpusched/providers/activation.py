"""Shell lines that load modules and activate conda or a venv, or else fail the job.

A pool keeps them in a file in the order's folder, so that an order's `Access` follows from its
machine id alone.
"""

import re
from shlex import quote

from gpusched.spec import JobSpec
from gpusched.spec.pools import ClusterPool, ShellPool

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

_FIND_CONDA = """\
for gpusched_conda in "${CONDA_EXE:-}" "$(unset -f conda; command -v conda)" \\
    "$HOME"/miniforge3/bin/conda "$HOME"/miniconda3/bin/conda "$HOME"/anaconda3/bin/conda ''
do [ ! -x "$gpusched_conda" ] || break; done
gpusched_conda=${gpusched_conda:-$(gpusched_ask_profile CONDA_EXE)}
if [ -z "$gpusched_conda" ] && [ -x /opt/conda/bin/conda ]; then
    gpusched_conda=/opt/conda/bin/conda
fi
"""

_CONDA = f"""{_FIND_CONDA}\
gpusched_lines=$(command "${{gpusched_conda:-conda}}" shell.posix activate %s) &&
eval "$gpusched_lines" \\
"""

# At a prompt these are functions from the profile. Each is fetched at its first use, since the
# setup may be what installs it.
_CONDA_TOOLS = f"""\
gpusched_fetch() {{
    unset -f "$1"
    [ -z "${{BASH_VERSION:-}}" ] || eval "$(bash -lic '{{
        for name in $(compgen -A function); do
            case $name in "$0" | _*conda* | _*mamba*) declare -f "$name" ;; esac
        done
        declare -p CONDA_EXE _CONDA_EXE _CONDA_ROOT CONDA_ENVS_PATH MAMBA_EXE MAMBA_ROOT_PREFIX |
            sed "s/^declare -[-a-z]*/export/"
    }} >&3' "$1" 3>&1 >/dev/null 2>&1 </dev/null)" 2>/dev/null
    [ "$1" = conda ] && [ "$(command -v conda)" != conda ] || return 0
    {_FIND_CONDA}
    [ -z "$gpusched_conda" ] || conda() {{
        case ${{1-}} in
            activate | deactivate)
                gpusched_lines=$("$gpusched_conda" shell.posix "$@") && eval "$gpusched_lines" ;;
            *) "$gpusched_conda" "$@" ;;
        esac
    }}
}}
"""

_VENV = """\
for gpusched_path in %s ''
do [ ! -r "$gpusched_path/bin/activate" ] || break; done
[ -n "$gpusched_path" ] && . "$gpusched_path/bin/activate" \\
"""


def activation(spec: JobSpec, pool: ShellPool | None = None) -> str:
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


def on_rental(spec: JobSpec) -> str:
    """Modules belong to a cluster, so a job that may go to either does without them here."""
    cluster = spec.cluster.model_copy(update={"modules": ()})
    return activation(spec.model_copy(update={"cluster": cluster}))


def prompt_tools(spec: JobSpec) -> str:
    """Lines that make `conda`, `mamba` and `module` work as at a prompt, if the job uses them."""
    text = f"{spec.setup or ''}\n{spec.command}"
    steps = [_MODULES] if re.search(r"\bmodule\s+(load|add|purge|use|swap)\b", text) else []
    if names := sorted(set(re.findall(r"(?<![\w/.-])(conda|mamba|micromamba)\s", text))):
        steps.append(_CONDA_TOOLS)
        steps += [f'{name}() {{ gpusched_fetch {name}; {name} "$@"; }}\n' for name in names]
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
