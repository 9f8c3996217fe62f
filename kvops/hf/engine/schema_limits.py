"""The limits on a JSON schema. llguidance compiles one by recursion, so a deep one overflows its stack."""

import json
from typing import Any
from urllib.parse import unquote

MAX_DEPTH = 256  # of objects and arrays, where following a "$ref" counts as one more level
MAX_OBJECTS = 10_000  # compiling takes a time that is quadratic in an object's optional properties
TOO_DEEP = f"json_schema is nested more than {MAX_DEPTH} levels deep, with its $refs followed"


def check_size(text: str) -> None:
    """Raises `ValueError` if the schema with this JSON text is past a limit."""
    objects: list[dict[str, Any]] = []
    root = json.loads(text, object_hook=lambda x: objects.append(x) or x)  # type: ignore[func-returns-value]
    if len(objects) > MAX_OBJECTS:
        raise ValueError(f"json_schema has {len(objects)} objects: expected at most {MAX_OBJECTS}")
    named = {_last_part(x[key]): x for x in objects for key in ("$id", "$anchor") if key in x}
    heights: dict[int, int] = {}  # by a node's id

    def height(node: Any, depth: int) -> int:
        if not isinstance(node, dict | list):
            return 0
        if id(node) not in heights and depth < MAX_DEPTH:
            heights[id(node)], below = 0, 0  # a recursive schema stops when it comes back here
            children = node if isinstance(node, list) else [*node.values(), _target(node, root, named)]
            for child in children:
                below = max(below, height(child, depth + 1))
            heights[id(node)] = below + 1
        if depth + heights.get(id(node), 1) > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        return heights[id(node)]

    height(root, 0)


def _target(node: dict[str, Any], root: Any, named: dict[str, Any]) -> Any:
    """What the node's "$ref" points to, or None. llguidance reports a reference that leads nowhere."""
    if not isinstance(reference := node.get("$ref"), str):
        return None
    resource, _, fragment = unquote(reference).partition("#")
    anchor, *path = fragment.split("/")
    target = named.get(anchor or _last_part(resource), root)
    for key in path:
        members = {str(i): x for i, x in enumerate(target)} if isinstance(target, list) else target
        target = members.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return target


def _last_part(uri: Any) -> str:
    return str(uri).rpartition("/")[2].strip("#")
