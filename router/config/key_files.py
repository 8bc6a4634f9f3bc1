"""Reading each key's `key_file`. No problem quotes the file, and only hashes are kept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from router.config.keys import hash_key
from router.config.paths import shown_path
from router.config.schema import Config

# RFC 6750's bearer token. A line such as NAME=KEY, or one in quotes, is thus not taken for a key.
_TOKEN = re.compile(r"[\w.~+/-]+=*", re.ASCII)
# A write that was cut short must not leave a key that can be guessed.
_MIN_KEY_CHARS = 16


@dataclass(frozen=True)
class KeyFile:
    """The hashes of a file's keys, or why it cannot be used."""

    hashes: tuple[str, ...] = ()
    problem: str = ""


def read_key_files(config: Config) -> dict[str, KeyFile]:
    """By the key's name."""
    return {name: _read(key.key_file) for name, key in config.keys.items() if key.key_file}


def with_key_files(config: Config, files: Mapping[str, KeyFile], last_good: Config) -> Config:
    """The config with its files' keys. A name whose file is bad keeps its keys in `last_good`."""
    keys = dict(config.keys)
    for name, file in files.items():
        kept = last_good.keys[name].hashes if name in last_good.keys else ()
        keys[name] = keys[name].model_copy(update={"sha256": file.hashes or kept})
    return config.model_copy(update={"keys": keys})


def _read(path: str) -> KeyFile:
    try:
        return KeyFile(_hash_lines(_read_text(Path(path))))
    except ValueError as error:
        return KeyFile(problem=f"{error}{shown_path(path)}")


def _read_text(path: Path) -> str:
    try:
        # Reading a pipe could block the gateway for ever.
        if path.exists() and not path.is_file():
            raise ValueError("is a folder or a pipe; name a file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("is not UTF-8 text; save it as UTF-8") from None


def _hash_lines(text: str) -> tuple[str, ...]:
    hashes = []
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        # A rule of dashes between two keys would be a key that anyone can guess.
        if not (_TOKEN.fullmatch(line) and any(map(str.isalnum, line))):
            raise ValueError(
                f"line {number} is not a key; write one a line, with no name or quotes, "
                "in letters, digits and - . _ ~ + /"
            )
        if len(line) < _MIN_KEY_CHARS:
            raise ValueError(
                f"line {number} is too short; a key needs at least {_MIN_KEY_CHARS} characters"
            )
        hashes.append(hash_key(line.encode()))
    if not hashes:
        raise ValueError("has no key; write one a line")
    return tuple(hashes)
