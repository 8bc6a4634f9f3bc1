"""Reading a YAML file into a schema. An error names file, line, key and fix, never the value."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from router.config.errors import ConfigError, suggest

KeyPath = tuple[str, ...]
_Schema = TypeVar("_Schema", bound=BaseModel)

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
# Stands for ${...} while the file is parsed, where its braces would break a {...} mapping.
_MASK = re.compile("\ue000(\\d+)\ue001")
_WANTED = {
    "float_parsing": "expected a number, with no unit or comma",
    "int_parsing": "expected a whole number, with no unit or comma",
    "dict_type": "expected names, each with its settings, such as name: {key: value}",
    "tuple_type": "expected a list, such as [a, b]",
    "too_short": "is empty; give at least one",
    "missing": "is missing; add it",
}
# Words in the parser's messages, and the fix for each.
_YAML_FIXES = {
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the backticks",
    "undefined alias": "a value that starts with * needs quotes, or an anchor of that name",
    "scanning an alias": "a value that starts with * needs quotes",
}


def load_document(path: Path, schema: type[_Schema]) -> _Schema:
    document = Document(str(path), schema)
    return document.validate(document.read(path))


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path}: is not UTF-8 text; save it as UTF-8.") from None


@dataclass
class Document(Generic[_Schema]):
    """YAML read as text, lists and mappings alone. The schema knows which are numbers, so YAML's
    own guesses (`no` is false, `0123` is 83) never apply."""

    name: str
    schema: type[_Schema]
    # By dotted path, which is all that a check across sections gives. Names can have dots too.
    lines: dict[str, int] = field(default_factory=dict)
    _variables: list[re.Match[str]] = field(default_factory=list)

    def read(self, path: Path) -> dict[str, Any]:
        # Text copied from a web page has no-break spaces, which YAML takes for letters.
        text = _read_text(path).replace("\u00a0", " ")
        try:
            root = yaml.compose(_VARIABLE.sub(self._mask, text), yaml.SafeLoader)
            values = self._read(root, ()) if root else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            found = f"{error.context} {error.problem}"
            fixes = (fix for words, fix in _YAML_FIXES.items() if words in found)
            problem = next(fixes, error.problem)
            raise ConfigError(f"{self.name}:{line}: is not valid YAML: {problem}.") from None
        except (yaml.YAMLError, RecursionError):
            raise ConfigError(f"{self.name}: is not valid YAML text.") from None
        if not isinstance(values, dict):
            first = next(
                key for key, info in self.schema.model_fields.items() if info.is_required()
            )
            raise ConfigError(f"{self.name}: has no settings; start with `{first}:`.")
        return values

    def validate(self, values: Mapping[str, Any]) -> _Schema:
        try:
            return self.schema.model_validate(values)
        except ValidationError as error:
            details = error.errors()
            raise self.error(*(_explain(detail, self.schema) for detail in details)) from None

    def error(self, *problems: tuple[KeyPath, str]) -> ConfigError:
        return ConfigError("\n".join(self._place(*entry) for entry in problems))

    def _place(self, path: KeyPath, problem: str) -> str:
        parents = (".".join(path[:n]) for n in range(len(path), 0, -1))
        line = next((f":{self.lines[it]}" for it in parents if it in self.lines), "")
        return f"{self.name}{line}: {'.'.join(path)}: {problem}"

    def _mask(self, variable: re.Match[str]) -> str:
        self._variables.append(variable)
        return f"\ue000{len(self._variables) - 1}\ue001"

    def _read(self, node: yaml.Node, path: KeyPath) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*path, str(n))) for n, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, path)
        if node.tag.endswith(":null"):
            return None
        return _MASK.sub(lambda mask: self._expand(mask, path), node.value).strip()

    def _read_mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                bases = self._read(value, path)
                for base in bases if isinstance(bases, list) else [bases]:
                    merged = (base if isinstance(base, dict) else {}) | merged
                continue
            name = str(self._read(key, path))
            self.lines[".".join((*path, name))] = key.start_mark.line + 1
            if name in values:
                raise self.error(((*path, name), "is given twice; remove one"))
            values[name] = self._read(value, (*path, name))
        # A section whose lines are all commented out is as good as absent.
        return {
            name: value
            for name, value in (merged | values).items()
            if path or value is not None or name not in self.schema.model_fields
        }

    def _expand(self, mask: re.Match[str], path: KeyPath) -> str:
        name, default = self._variables[int(mask[1])].groups()
        value: str | None = os.environ.get(name, "").strip() or default
        if value is None:
            raise self.error((path, f"the environment variable {name} is not set; export it"))
        return value


def _explain(details: ErrorDetails, schema: type[BaseModel]) -> tuple[KeyPath, str]:
    path = tuple(str(part) for part in details["loc"] if part != "[key]")
    problem = details["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if details["type"] == "extra_forbidden":
        return _explain_unknown_key(path, schema, has_value=details["input"] is not None)
    if details["type"] == "model_type":
        keys = ", ".join(_keys_at(path, schema))
        return path, f"expected {{key: value}} pairs; its keys are {keys}"
    if path[-2:] in (("url", "0"), ("key", "0"), ("sha256", "0")):
        # A single value is read as a list of one.
        path = path[:-1]
    if not path:
        # Checks across sections begin their message with the key.
        key, _, problem = problem.partition(": ")
        path = tuple(key.split("."))
    return path, _WANTED.get(details["type"], problem)


def _explain_unknown_key(
    path: KeyPath, schema: type[BaseModel], *, has_value: bool
) -> tuple[KeyPath, str]:
    if path[-1].isdigit():
        return path[:-1], "a comma splits a number here; write it like 0.15 or 1500"
    known = _keys_at(path[:-1], schema)
    if not (has_value or ":" in path[-1] or get_close_matches(path[-1], known)):
        # Do not quote it: in {key: A, B} it is the second secret.
        return path[:-1], "has an entry with no value; write several values as a list, like [a, b]"
    if ":" in path[-1] or len(path[-1]) > 30:
        # Do not quote it: it may be a key and its secret value with no space between.
        return path[:-1], "has an entry that is not `key: value`; put a space after the colon"
    return path, f"is not a setting; {suggest(path[-1], known)}"


def _keys_at(path: KeyPath, section: type[BaseModel]) -> list[str]:
    """The keys that the section at this path may hold."""
    types = {info.alias or name: info.annotation for name, info in section.model_fields.items()}
    if not path:
        return list(types)
    outer = types[path[0]]
    inner: Any = next(t for t in (outer, *get_args(outer)) if hasattr(t, "model_fields"))
    # Under a mapping or a list, the next part is a name that the user chose, or a position.
    return _keys_at(path[2:] if get_origin(outer) in (dict, tuple) else path[1:], inner)
