"""A YAML loader for job files.

The stock loaders read NO as false and 1:30 as 90, let a repeated key win in silence, and do not
count what aliases expand to.
"""

from typing import Any

import yaml
from yaml.composer import Composer

from gpusched.errors import InputError
from gpusched.spec.tables import MAX_FILE_BYTES, VERBATIM_TABLES, unique_keys

MAX_DEPTH = 20
_NULL = "tag:yaml.org,2002:null"


def _refuse(problem: str, where: Any) -> InputError:
    return InputError(f"line {where.start_mark.line + 1}: {problem}")


class JobLoader(Composer, yaml.CBaseLoader):
    """Every scalar stays text, but for a null outside `env` and `sweep`."""

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        Composer.__init__(self)
        self._depth = self._size = 0
        self._anchor_sizes: dict[str, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        start, is_alias = self._size, isinstance(event, yaml.AliasEvent)
        if self._depth > MAX_DEPTH:
            raise _refuse("is nested too deeply", event)
        if is_alias and event.anchor not in self._anchor_sizes:
            raise _refuse("put a value that begins with * in quotes", event)
        if not is_alias and event.tag not in (None, "tag:yaml.org,2002:str"):
            raise _refuse("put a value that begins with ! in quotes", event)
        if (
            isinstance(event, yaml.ScalarEvent)
            and event.anchor
            and not (event.value or event.style)
        ):
            raise _refuse("put a value that begins with & in quotes", event)
        text = getattr(event, "value", "")
        self._size += self._anchor_sizes[event.anchor] if is_alias else 1 + len(text)
        if self._size > MAX_FILE_BYTES:
            raise _refuse("is over 1 MB with its aliases written out", event)
        if is_alias:
            return super().compose_node(parent, index)
        self.anchors.pop(event.anchor, None)  # YAML lets a later anchor replace an earlier one
        self._anchor_sizes.pop(event.anchor, None)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchor_sizes[event.anchor] = self._size - start
        if isinstance(node, yaml.ScalarNode) and event.implicit[0]:
            node.tag = _NULL if text.lower() in ("", "~", "null") else node.tag
        return node

    def construct_document(self, node: Any, verbatim: bool = False, parent: str = "") -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL and not verbatim else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.construct_document(item, verbatim) for item in node.value]
        merged: dict[str, Any] = {}
        items = []
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refuse("a key must be text; put a value that begins with { in quotes", key)
            is_table = key.value in VERBATIM_TABLES and not isinstance(child, yaml.ScalarNode)
            is_stage = parent == "stages"  # which may well be called "sweep"
            value = self.construct_document(
                child, verbatim or (is_table and not is_stage), key.value
            )
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
            else:
                items.append((key.value, value))
        return merged | unique_keys(items)
