"""A bound on TOML's dotted keys, for which `tomllib` needs far more memory than their text."""

import re

from gpusched.errors import InputError

MOST_KEY_PARTS = 8
MOST_DOTS = 20_000

_PART = r"""[\w-]++|"(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?"""
_TOKEN = re.compile(
    r'''\#.*|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}'''
    r"""|'''(?:[^']++|'(?!''))*+'{0,5}"""
    rf"|(?P<number>\d[\w-]*+\.\d[\w-]*+(?![ \t]*+[.=]))"
    rf"|(?:{_PART})(?P<dotted>(?:[ \t]*+\.[ \t]*+(?:{_PART}))++)?"
)


def check_keys(text: str) -> None:
    dots = 0
    for token in _TOKEN.finditer(text):
        if token["dotted"]:
            count = len(re.findall(_PART, token["dotted"]))
            dots += count
            if count >= MOST_KEY_PARTS or dots > MOST_DOTS:
                line = text.count("\n", 0, token.start()) + 1
                raise InputError(f"line {line}: its keys are nested too deeply; use fewer dots")
