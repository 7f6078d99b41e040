"""An HTTPS server on loopback, with files and a small imitation of the Hugging Face Hub."""

import datetime
import hashlib
import ipaddress
import threading
from contextlib import contextmanager

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flask import Flask, Response, abort, redirect, request
from werkzeug.serving import make_server

TOKEN = "hf_a-token-for-tests"


class Web:
    def __init__(self):
        self.files, self.commits, self.is_private = {}, [], False
        self.downloads = []  # each one's path, and whether the agent made it

    def commit(self, files):
        self.commits.append((hashlib.sha1(repr(files).encode()).hexdigest(), files))

    def app(self):
        app = Flask(__name__)

        def send(data):
            self.downloads.append((request.path, request.user_agent.string == "gpusched"))
            response = Response(data)
            response.set_etag(hashlib.sha1(data).hexdigest())
            return response

        def files_of(revision):
            if self.is_private and request.headers.get("Authorization") != f"Bearer {TOKEN}":
                abort(401)
            return (
                self.commits[-1] if revision == "main" else (revision, dict(self.commits)[revision])
            )

        @app.get("/files/<name>")
        def file(name):
            return send(self.files[name]) if name in self.files else abort(404)

        @app.get("/api/datasets/lab/set")
        @app.get("/api/datasets/lab/set/revision/<revision>")
        def describe(revision="main"):
            sha, files = files_of(revision)
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return {"id": "lab/set", "sha": sha, "private": self.is_private, "siblings": siblings}

        @app.get("/datasets/lab/set/resolve/<revision>/<path:name>")
        def resolve(revision, name):
            data = files_of(revision)[1][name]
            if not name.endswith(".bin"):
                return send(data)
            self.files[digest := hashlib.sha1(data).hexdigest()] = data
            return redirect(f"{self.url.replace('127.0.0.1', 'localhost')}/files/{digest}")

        return app


def _certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tests")])
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return str(path)


@contextmanager
def web_server(folder):
    web, certificate = Web(), _certificate(folder / "certificate.pem")
    server = make_server("127.0.0.1", 0, web.app(), threaded=True, ssl_context=(certificate, None))
    web.url = f"https://127.0.0.1:{server.port}"
    web.trust = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), certificate)
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield web
    finally:
        server.shutdown()
        thread.join()
