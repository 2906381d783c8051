"""Read and check the numbers, flags and short strings that users give as options."""

import math
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any


def split_choice(text: str) -> tuple[str, list[str]]:
    """``" Geometric: 1, 1.1"`` becomes ``("geometric", ["1", "1.1"])``."""
    name, colon, arguments = "".join(text.split()).lower().partition(":")
    return name.replace("-", "_"), arguments.split(",") if colon else []


def choice(argument: str, value: Any, known: Collection[str]) -> str:
    """The one of ``known`` that ``value`` spells, whatever its case and spaces."""
    if isinstance(value, str):
        for name in known:
            if split_choice(name) == split_choice(value):
                return name
    raise ValueError(f"{argument} must be one of {', '.join(known)}; got {value!r}")


def number(argument: str, value: Any, low: float = 0.0, high: float = math.inf, *, above: bool = False) -> float:
    """A finite number in [low, high], or in (low, high] with ``above``. Text counts: YAML reads ``3e-4`` as text."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if math.isfinite(result) and low <= result <= high and not (above and result == low):
        return result
    lower = f" {'>' if above else '>='} {low:g}" if low > -math.inf else ""
    upper = f" and <= {high:g}" if high < math.inf else ""
    raise ValueError(f"{argument} must be a finite number{lower}{upper}; got {value!r}")


def integer(argument: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """A whole number in [low, high], also when written as ``1e5``."""
    result = number(argument, value, low, high)
    if not result.is_integer():
        raise ValueError(f"{argument} must be a whole number; got {value!r}")
    return int(result)


def flag(argument: str, value: Any) -> bool:
    """True or false. Plain ``bool`` would take the text ``"false"`` for true."""
    spelled = str(value).strip().lower()
    if spelled not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError(f"{argument} must be true or false; got {value!r}")
    return spelled in ("true", "yes", "1")


def refuse_unknown(owner: str, names: Iterable[str], known: Collection[str], error: type[Exception] = ValueError) -> None:
    """Raise for the first of ``names`` that is not known, with the likely spelling."""
    for name in names:
        if name not in known:
            hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, known, n=1))
            raise error(f"{owner} has no option {name!r}.{hint} It accepts: {', '.join(sorted(known))}")
