"""The proxy of docs/server.md, with a certificate of our own in place of a public one."""

from pathlib import Path

import requests

from tests.support.needs import need
from tests.support.servers import free_port, is_listening
from tests.support.waiting import until
from tests.support.web import _certificate

GLOBAL_OPTIONS = (
    "{\nadmin off\nauto_https off\nocsp_stapling off\nservers {\nprotocols h1 h2\n}\n}\n"
)


def test_a_job_is_run_and_entered_through_the_proxy(make_server, tmp_path):
    server, port = make_server(local_gpus="0"), free_port()
    certificate = _certificate(tmp_path / "certificate.pem")
    site = (Path(__file__).parents[2] / "deploy/Caddyfile").read_text()
    own = f"localhost:{port} {{\nbind 127.0.0.1\ntls {certificate} {certificate}"
    site = site.replace("gpus.example.org {", own).replace(":8265", f":{server.port}")
    (tmp_path / "Caddyfile").write_text(GLOBAL_OPTIONS + site)
    folders = dict.fromkeys(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(tmp_path))
    server.stack.spawn(need("caddy"), "run", "--config", tmp_path / "Caddyfile", env=folders)
    server.stack.start()
    until(lambda: is_listening(port), what=server.stack.logs)
    ada = server.user("ada", url := f"https://localhost:{port}", pools="local")
    (ada.work / "data").write_text("sent\n")

    assert "no certificate that this computer trusts" in ada.cli("status", code=1).stderr
    ada.env["REQUESTS_CA_BUNDLE"] = certificate
    ran = ada.cli("run", "--inputs=data", "--outputs=out", "--", "tee out < data")
    assert ran.stdout.startswith("sent\n") and (ada.work / "out").read_text() == "sent\n"
    ada.cli("add", "--name=a/b", "--", "sleep 600")
    server.stack.event("a/b", "started")
    assert ada.cli("ssh", "a/b", "--", "echo in").stdout == "in\n"
    entered = requests.post(f"{url}/sign-in", {"token": ada.token}, verify=certificate)
    assert "a/b" in entered.text and "Secure" in entered.history[0].headers["Set-Cookie"]
    server.kill()
    assert "its proxy gives 502" in ada.cli("status", code=1).stderr
