"""`pytest --quick` runs the tests that start no process and no server, and are not marked `slow`.

No list says which they are. A test is skipped at the moment that it would start either.
"""

import sys
import threading

import pytest

STARTS = {"subprocess.Popen", "os.fork", "socket.bind"}  # audit events
OUR_PACKAGES = {"gpusched", "workers", "tests", "benchmarks"}


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            is_missing = isinstance(cause, ModuleNotFoundError) and cause.name
            if is_missing and cause.name.partition(".")[0] not in OUR_PACKAGES:
                pytest.skip(f"needs {cause.name}, which only `make test` installs")
            raise


class Quick:
    def __init__(self):
        self._testing_thread = None
        sys.addaudithook(self._audit)

    def _audit(self, event, _arguments):
        if event in STARTS and threading.current_thread() is self._testing_thread:
            pytest.skip("starts a process or a server")

    def pytest_pycollect_makemodule(self, module_path, parent):
        return _Module.from_parent(parent, path=module_path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item):
        if item.get_closest_marker("slow"):
            pytest.skip("is marked slow")
        self._testing_thread = threading.current_thread()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        self._testing_thread = None
        return (yield)
