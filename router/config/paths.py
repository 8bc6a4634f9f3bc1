"""The paths of the files that a config names."""

import os
import re
from pathlib import Path
from typing import Any


def anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make relative paths start at `folder`. The values are not yet validated."""

    def anchor(section: dict[str, Any], name: str) -> None:
        if (path := section.get(name)) and isinstance(path, str):
            # Links are not resolved: Kubernetes rotates a secret by moving one.
            section[name] = str(folder.absolute() / os.path.expanduser(path))

    for backend in _as_mapping(values.get("backends")).values():
        tls = _as_mapping(_as_mapping(backend).get("tls"))
        for name in tls:
            anchor(tls, name)
    for key in _as_mapping(values.get("keys")).values():
        anchor(_as_mapping(key), "key_file")


def shown_path(path: str | None) -> str:
    """What does not look like a file's name may be a key that was pasted in its place."""
    if path and (os.path.exists(path) or re.fullmatch(r".{1,200}\.\w{1,6}", path)):
        return f" ({path})"
    return ""


def _as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
