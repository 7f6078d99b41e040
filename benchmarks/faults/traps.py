"""Faults that the campaign sets and a worker springs. They are files, so they outlive kills."""

import itertools
import json
import os
import time
from contextlib import suppress
from fnmatch import fnmatchcase


class Traps:
    def __init__(self, folder):
        self._set, self._sprung = folder / "set", folder / "sprung"
        self._seen, self._spent = folder / "seen", folder / "spent"
        for each in (self._set, self._sprung, self._seen, self._spent):
            each.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count()
        self._known = set()

    # The campaign's side

    def set(self, action, pattern):
        """A crash springs only at a point that has had none yet."""
        name = f"{next(self._numbers)}|{action}|{pattern}"
        (self._set / name).touch()
        return name

    def report(self, name):
        """Where it sprang, or None."""
        with suppress(FileNotFoundError, json.JSONDecodeError):
            return json.loads((self._sprung / name).read_text())
        return None

    def withdraw(self, name):
        """Whether no worker had taken it."""
        try:
            (self._set / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def release(self, name):
        (self._sprung / name).unlink(missing_ok=True)

    def seen(self):
        return set(os.listdir(self._seen))

    def crashed(self):
        return set(os.listdir(self._spent))

    # A worker's side

    def spring(self, point, actions, details):
        """The action of a trap that this point sets off. A "hold" returns once it is released."""
        if point not in self._known:
            self._known.add(point)
            (self._seen / point).touch()
        for name in os.listdir(self._set):
            _, action, pattern = name.split("|")
            if action not in actions or not fnmatchcase(point, pattern):
                continue
            if (action == "crash" and (self._spent / point).exists()) or not self.withdraw(name):
                continue
            report = {"point": point, "pid": os.getpid(), **details}
            (self._sprung / name).write_text(json.dumps(report))
            if action == "crash":
                (self._spent / point).touch()
            while action == "hold" and (self._sprung / name).exists():
                time.sleep(0.02)
            return action
        return None
