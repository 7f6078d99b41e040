from textwrap import dedent

import pytest

from gpusched.errors import InputError
from gpusched.spec.source import read_specs


class Files:
    """Writes a file in the current folder, and reads it as `add` would."""

    def __init__(self, folder, name):
        self.path = folder / name

    def read(self, text, **flags):
        self.path.write_text(dedent(text), encoding="utf-8")
        return read_specs(self.path, flags)

    def fields(self, text, *names, **flags):
        job = self.read(text, **flags).spec
        return {name: getattr(job, name) for name in names}

    def notes(self, text, **flags):
        return "\n".join(self.read(text, **flags).notes)

    def refusal(self, text, **flags):
        with pytest.raises(InputError) as error:
            self.read(text, **flags)
        return str(error.value)


def copies(spec):
    return [(rule.src, rule.dst or rule.src) for rule in spec.inputs]
