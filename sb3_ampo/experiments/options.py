"""Options as people write them, on a command line or in YAML, turned into plain data."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_WORDS = {"none": None, "null": None, "true": True, "false": False}
_OPTION_START = re.compile(r"(?:^|\s)([A-Za-z_][\w-]*)\s*=")


class _StrictLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a setting silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise ValueError(f"{name!r} is given twice (line {key.start_mark.line + 1})")
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a mapping of `name: value` lines")
    return content


def clean_keys(options: dict[Any, Any]) -> dict[str, Any]:
    """Lower-case names with underscores, so that ``Mirror-Map`` is ``mirror_map``."""
    cleaned = {re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in options.items()}
    if len(cleaned) < len(options):
        raise ValueError(f"An option is given twice among: {', '.join(map(str, options))}")
    return cleaned


def plain(value: Any) -> Any:
    """Numbers, flags and the Zoo's ``"dict(...)"`` strings as data, at any depth. No code is run."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _NUMBER.fullmatch(text):
        return float(text) if re.search("[.eE]", text) else int(text)
    try:
        if text.startswith("dict("):
            return plain(_literal(ast.parse(text, mode="eval").body))
        if text.startswith(("{", "[", "'", '"')):
            return plain(yaml.safe_load(text))
    except (SyntaxError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the value {text!r}: {error}") from error
    return _WORDS.get(text.lower(), text)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Attribute):
        return ast.unparse(node)  # a class such as nn.ReLU stays a name until the agent is built
    return ast.literal_eval(node)


def parse_options(words: Iterable[str]) -> dict[str, Any]:
    """``name=value`` pairs. A value runs to the next name, so it may hold spaces and brackets."""
    text = " ".join(words).strip()
    starts = [match for match in _OPTION_START.finditer(text) if _outside_brackets(text[: match.start()])]
    if text and (not starts or starts[0].start() > 0):
        raise ValueError(f"Options are written name=value; got {text!r}")
    ends = [match.start() for match in starts[1:]] + [len(text)]
    options: dict[str, Any] = {}
    for match, end in zip(starts, ends, strict=False):
        if match[1] in options:
            raise ValueError(f"The option {match[1]!r} is given twice in {text!r}")
        options[match[1]] = plain(text[match.end() : end])
    return options


def _outside_brackets(prefix: str) -> bool:
    return sum(map(prefix.count, "([{")) == sum(map(prefix.count, ")]}"))
