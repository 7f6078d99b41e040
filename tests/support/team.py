"""A stack that serves its API, and the laptops of its users."""

from functools import cached_property

import requests

from gpusched import Client, protocol
from tests.support.servers import free_port, is_listening
from tests.support.stack import QUICK, Stack
from tests.support.waiting import until


class Server:
    def __init__(self, stack):
        self.stack, self.port, self.laptops = stack, free_port(), []
        self.url, self.backend = f"http://127.0.0.1:{self.port}", stack.client._backend

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        for laptop in self.laptops:
            laptop.close()

    def start(self):
        self.process = self.stack.fork("gpusched", "web", f"--port={self.port}")
        until(lambda: is_listening(self.port), what=self.stack.logs)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def user(self, name, url=None, **options):
        """`options` are those of `protocol.AddUser`."""
        made = self.backend.add_user(protocol.AddUser(name=name, **options))
        self.laptops.append(Laptop(self, made, url or self.url))
        return self.laptops[-1]

    def change(self, name, **changes):
        self.backend.change_user(name, protocol.UserChanges(**changes))

    def call(self, method, route, token=None, headers=None, **options):
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        url = self.url + protocol.PREFIX + route
        return requests.request(method, url, headers=headers, timeout=60, **options)


class Laptop(Stack):
    """It has the server's URL and a token, and nothing else."""

    def __init__(self, server, made, url):
        self.server, self.token, self.token_id = server, made["token"], made["token_id"]
        settings = dict.fromkeys(QUICK) | {"api_url": url, "api_token": self.token}
        super().__init__(server.stack.folder / f"laptop-{made['name']}", **settings)

    @cached_property
    def client(self):
        url = self.own_env["GPUSCHED_API_URL"]
        return Client(home=self.home, api_url=url, api_token=self.token)

    def call(self, method, route, **options):
        return self.server.call(method, route, self.token, **options)

    def start(self, env=None):
        return self.server.stack.start(env)

    def logs(self):
        return super().logs() + self.server.stack.logs()
