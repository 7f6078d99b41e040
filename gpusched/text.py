"""What a stranger's text may show on a terminal, and names that are alike in every locale."""

import codecs
import hashlib
import os
import re
from ipaddress import ip_address

_LONGEST_SEQUENCE = 2048
# Bodies of CSI sequences (colours, cursor), strings (titles, clipboard) and short escapes.
_CSI = r"\[[0-?]{0,64}[ -/]{0,8}"
_STRING = rf"[\]PX^_][^\x07\x1b\n]{{0,{_LONGEST_SEQUENCE}}}"
_SHORT = r"[ -/]{0,8}"
_UNSAFE = re.compile(
    rf"\x1b(?:{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\)|{_SHORT}[0-~])"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_STRING}\x1b?|{_SHORT})\Z")


def printable(data: bytes | str) -> str:
    """The text without escape sequences or control characters, but for \\n, \\t and \\r."""
    return _UNSAFE.sub("", data.decode(errors="replace") if isinstance(data, bytes) else data)


def plain(data: bytes | str) -> str:
    """The text on one line, with no control character at all."""
    return " ".join(printable(data).split())


def one_line(data: bytes | str, limit: int = 300) -> str:
    """The end of a machine's words, fit for an error message."""
    return plain(data)[-limit:]


def as_text(name: str) -> str:
    """An argument or a file's name, which is often UTF-8 even where the locale is not."""
    try:
        return os.fsencode(name).decode()
    except UnicodeError:
        return name


def portable(name: str | os.PathLike[str]) -> str:
    """A path or variable of this process as a worker sees it, since workers run in UTF-8."""
    return os.fsencode(name).decode(errors="surrogateescape")


def native(name: str) -> str:
    """The reverse of `portable`."""
    return os.fsdecode(name.encode(errors="surrogateescape"))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def job_id_for(task_id: str) -> str:
    """A producer's task id as it is if it is plain, or else its hash."""
    is_plain = re.fullmatch(r"\w[\w.-]{0,99}", task_id, re.ASCII)
    return task_id if is_plain else hashlib.sha256(task_id.encode()).hexdigest()[:32]


class PrintableStream:
    """`printable` for chunks that may end inside a character or an escape sequence."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, data: bytes, final: bool = False) -> str:
        text = self._held + self._decoder.decode(data, final)
        tail = max(0, len(text) - _LONGEST_SEQUENCE - 3)
        unfinished = None if final else _UNFINISHED.search(text, tail)
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return printable(text[:cut])
