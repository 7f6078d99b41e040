"""A transport from another package, which works as `kubectl exec` does."""

import pytest
from pydantic import TypeAdapter

from gpusched.remote.access import Access, Container, PluginTarget, SshTarget
from gpusched.remote.errors import RemoteError, Unreachable
from gpusched.remote.host import Host
from gpusched.remote.transports.base import Transport
from gpusched.spec import PathRule
from tests.remote.conftest import Order, contents, program, snapshot

ACCESS = TypeAdapter(Access)
KUBECTL = """
[ "$3" = trainer ] || { echo "pods \\"$3\\" not found" >&2; exit 1; }
echo 'Defaulted container "main"'
shift 4
exec "$@"
"""


class PodExec(Transport):
    name = "kubectl exec"

    def __init__(self, options):
        self._pod = options["pod"]

    def argv(self, command, *, terminal=False):
        return ["kubectl", "exec", "-it" if terminal else "-i", self._pod, "--", *command]


@pytest.fixture
def pod(tmp_path, tools, monkeypatch):
    """Installs the transport, and gives a pod's access as it comes back from the database."""
    program(tools, "kubectl", KUBECTL)
    (package := tmp_path / "site/pods-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: pods\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[gpusched.transports]\npod = {__name__}:PodExec\n")
    monkeypatch.syspath_prepend(package.parent)

    def access(name):
        target = PluginTarget(transport="pod", options={"pod": name})
        return ACCESS.validate_json(ACCESS.dump_json(Access(plugin=target, root=str(tmp_path))))

    return access


def test_a_plugin_stages_runs_polls_and_pulls_a_job(pod, artifacts, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "data").write_text("input")
    order = Order(pod("trainer"), None, artifacts)
    assert order.host.connect()
    command = "tr a-z A-Z <data >result; echo done"
    inputs = snapshot(artifacts, project, PathRule(".")).pointer
    order.start(command, inputs=inputs, outputs=[PathRule("result")])
    status = order.finish()
    assert (status.exit_code, status.log) == (0, b"done\n")
    artifacts.download(order.outputs().pointer, tmp_path / "fetched")
    assert contents(tmp_path / "fetched") == {"result": b"INPUT"}
    order.host.end(clean=True)
    assert not order.work.exists()


def test_a_command_that_never_began_is_unreachable(pod):
    with pytest.raises(Unreachable, match='kubectl exec failed: pods "gone" not found'):
        Host(pod("gone"), "order", None, None).poll(0)


def test_a_missing_plugin_is_named():
    with pytest.raises(RemoteError, match="'absent' is not installed"):
        Host(Access(plugin=PluginTarget(transport="absent")), "order", None, None)


def test_access_stored_without_the_plugin_field_loads():
    assert ACCESS.validate_python({"ssh": None, "root": "/runs"}).is_local
    stored = {"ssh": {"host": "h", "container": {"name": "c", "sudo": True}}}
    target = SshTarget(host="h", container=Container(name="c", sudo=True))
    assert ACCESS.validate_python(stored).target == target
