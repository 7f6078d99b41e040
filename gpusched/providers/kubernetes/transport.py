"""Commands inside a pod, through `kubectl exec`."""

from collections.abc import Mapping, Sequence

from gpusched.providers.base import AuthError
from gpusched.providers.kubernetes.kubectl import Kubectl
from gpusched.providers.kubernetes.manifest import CONTAINER
from gpusched.remote.errors import Unreachable
from gpusched.remote.transports.base import Transport

# kubectl exits with 1 for its own failures, and with 0 if a stream ends without any status. So
# success travels as an exit code of its own, and only a code that the pod has reported counts.
_SUCCESS = 213
_NO_STATUS = 255  # as with ssh
_KILLED = 137  # with its container
_IN_THE_POD = f"""\
"$@"
code=$?
case $code in 0) exit {_SUCCESS} ;; {_SUCCESS}) exit 1 ;; *) exit $code ;; esac"""
_HERE = f"""\
exec 3>&1
"$@" 2>&1 >&3 3>&- | {{
    code={_NO_STATUS} report='command terminated with exit code '
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in
            *"$report"*[0-9]) code=${{line##* }} && printf %s "${{line%"$report"*}}" ;;
            *) printf '%s\\n' "$line" ;;
        esac
    done >&2
    [ "$code" = {_SUCCESS} ] || exit "$code"
}}"""
_WITH_A_SHELL = 'export SHELL="${SHELL:-$(command -v bash || echo sh)}"; exec "$@"'


class KubectlExec(Transport):
    """`options` holds the pod's name and the fields of a `Kubectl`."""

    name = "kubectl exec"

    def __init__(self, options: Mapping[str, str]) -> None:
        fields = dict(options)
        self._pod = fields.pop("pod")
        self._kubectl = Kubectl(**fields)

    def argv(self, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        enter = self._command("exec", self._pod, f"--container={CONTAINER}", "--stdin")
        if terminal:
            return [*enter, "--tty", "--", "sh", "-c", _WITH_A_SHELL, "sh", *command]
        return ["/bin/sh", "-c", _HERE, "sh", *enter, "--", "sh", "-c", _IN_THE_POD, "sh", *command]

    def forward_argv(self, local_port: int, port: int) -> list[str]:
        return self._command("port-forward", f"pod/{self._pod}", f"{local_port}:{port}")

    def is_broken(self, code: int, stderr: str, *, started: bool) -> bool:
        return not started or code < 0 or code in (_NO_STATUS, _KILLED)

    def _command(self, *arguments: str) -> list[str]:
        try:
            return [*self._kubectl.argv(), *arguments]
        except AuthError as error:
            raise Unreachable(str(error)) from None
