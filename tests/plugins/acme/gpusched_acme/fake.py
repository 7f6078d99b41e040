"""Acme's service on loopback. It has one machine: a home folder and the processes that use it."""

import json
import secrets
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import psutil


class Service(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.key = f"acme-{secrets.token_hex(12)}"
        self.instances = {}

    def live(self):
        return [each for each in list(self.instances.values()) if not each["preempted"]]

    def answer(self, method, path, body):
        if path == "/types":
            return 200, [{"id": "small", "gpu": "RTX 4090", "usd_per_hour": "0.30"}]
        if method == "GET":
            return 200, list(self.instances.values())
        if method == "DELETE":
            if instance := self.instances.pop(path.rpartition("/")[2], None):
                power_off(instance)
            return 200, {}
        if self.live():
            return 409, {}
        name = secrets.token_hex(4)
        (home := self.folder / name).mkdir()
        self.instances[name] = {**body, "id": name, "home": str(home), "preempted": False}
        return 200, self.instances[name]

    def preempt(self):
        for instance in self.live():
            instance["preempted"] = True
            power_off(instance)


def power_off(instance):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == instance["home"]:
                process.kill()


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if (given := self.headers["Authorization"]) == f"Bearer {self.server.key}":
            status, reply = self.server.answer(self.command, self.path, body)
        else:
            status, reply = 401, {"error": f"{given} is not a key"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    with Service(folder) as service:
        thread = Thread(target=service.serve_forever, args=[0.01])
        thread.start()
        try:
            yield service
        finally:
            service.shutdown()
            thread.join()
            service.preempt()
