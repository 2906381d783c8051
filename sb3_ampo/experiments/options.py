"""Options as people write them, on a command line or in YAML, turned into plain data."""

import ast
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from sb3_ampo.parsing import integer

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_WORDS = {"none": None, "null": None, "true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf}
_OPTION_START = re.compile(r"(?:^|\s)([A-Za-z_][\w-]*)\s*=")
_QUOTED = re.compile(r"""(?<![^\s(\[{,:=])("[^"]*"|'[^']*')""")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3}|(,\d{3})+)")
_COUNT_NAME = re.compile(r"timesteps|seeds|first.seed|eval.episodes|learning.starts|n_\w+|(batch|buffer).size", re.IGNORECASE)


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, and reads ``010`` as 8, ``3e-4`` as text and ``{a:1}`` as one key."""

    def construct_word(self, node: yaml.ScalarNode) -> Any:
        return node.value if node.style else _read_word(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if node.flow_style and not (key.style or value.value) and (pair := re.match(r"(\w+) *[:=] *(.+)", str(key.value))):
                key.value, value.value, value.tag = *pair.groups(), key.tag
            if (name := str(key.value)) in seen:
                raise ValueError(f"{name!r} is given twice (line {key.start_mark.line + 1})")
            seen.add(name)
            if _is_count_with_thousands(name, str(value.value)):
                value.value = str(count(name, value.value))
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "str", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_word)


def count(argument: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """A whole number, also with commas between its thousands, as long as it cannot be read as a fraction."""
    if _THOUSANDS.fullmatch(text := str(value).strip()):
        *leading, _ = groups = re.split("[.,]", text)
        value = "".join(groups)
        if len(leading) == 1:  # fifty, or fifty thousand: it depends on the writer's country
            raise ValueError(f"{argument}: {text} is ambiguous; write {value}, or {leading[0]} if that is what you mean")
    return integer(argument, value, low, high)


def _is_count_with_thousands(name: str, text: str) -> bool:
    return bool(_COUNT_NAME.fullmatch(name) and _THOUSANDS.fullmatch(text))


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML (put text that holds ': ' in quotes): {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a mapping of `name: value` lines")
    return content


def clean_keys(options: dict[Any, Any]) -> dict[str, Any]:
    """Lower-case names with underscores, so that ``Mirror-Map`` is ``mirror_map``."""
    cleaned = {re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in options.items()}
    if len(cleaned) < len(options):
        raise ValueError(f"An option is given twice among: {', '.join(map(str, options))}")
    return cleaned


def read_number(text: str) -> int | float | str:
    """The number that a text spells, or else the text."""
    if not _NUMBER.fullmatch(text.strip()):
        return text
    return float(text) if re.search("[.eE]", text) else int(text)


def _read_word(text: str) -> Any:
    return _WORDS.get(text.lower(), read_number(text))


def plain(value: Any) -> Any:
    """The data that a text spells, or that each text in a Zoo entry does. What it quotes stays text, and no code is run."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        if text.startswith("dict("):
            return _literal(ast.parse(text, mode="eval").body)
        if text.startswith(("{", "[")):
            return yaml.load(text, _Loader)
    except (SyntaxError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the value {text!r}: {error}") from error
    return _read_word(text)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Attribute) or ast.unparse(node) == "RMSpropTFLike":
        return ast.unparse(node)  # a class such as nn.ReLU stays a name until the agent is built
    return ast.literal_eval(node)


def parse_options(words: Iterable[str]) -> dict[str, Any]:
    """``name=value`` pairs. A value runs to the next name, so it may hold spaces and brackets. A label stays text."""
    text = rest = " ".join(words).strip()
    options: dict[str, Any] = {}
    while rest:
        if not (start := _OPTION_START.match(rest)):
            raise ValueError(f"Options are written name=value; got {text!r}")
        name, rest = start[1], rest[start.end() :]
        if name in options:
            raise ValueError(f"The option {name!r} is given twice in {text!r}")
        end = _end_of_value(rest)
        options[name], rest = _read_value(name, rest[:end].strip()), rest[end:]
    return options


def _end_of_value(text: str) -> int:
    """At the next name outside quotes and brackets. A bracket that is never closed is only a character."""
    unquoted = _QUOTED.sub(lambda quoted: "#" * len(quoted[0]), text)
    ends = [start.start() for start in _OPTION_START.finditer(unquoted) if start[0][0].isspace()] + [len(text)]
    return next((end for end in ends if _all_closed(unquoted[:end])), ends[0])


def _all_closed(text: str) -> bool:
    depth = 0
    for character in text:
        depth = max(depth + (character in "([{") - (character in ")]}"), 0)
    return depth == 0


def _read_value(name: str, text: str) -> Any:
    (cleaned,) = clean_keys({name: None})
    text = text[1:-1] if _QUOTED.fullmatch(text) else text
    return text if cleaned == "label" else count(name, text) if _is_count_with_thousands(cleaned, text) else plain(text)
