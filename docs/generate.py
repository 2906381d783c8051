"""Write the parts of the manual that follow from the code: the API reference, and the tables of defaults."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sb3_ampo.learning.settings import ARGUMENTS, TUNED

DOCS = Path(__file__).parent
_AGENT_METHODS = "learn predict action_probabilities pretrain save load set_parameters save_replay_buffer load_replay_buffer"
# Each public name, and the members to show with it.
PUBLIC = {
    "sb3_ampo.AMPO": _AGENT_METHODS,
    "sb3_ampo.MDPO": "",
    "sb3_ampo.NPGLogLinear": "",
    "sb3_ampo.ampo.AMPOPolicy": "",
    "sb3_ampo.ampo.MlpLstmPolicy": "predict remember",
    "sb3_ampo.ampo.soap.Soap": "",
    "sb3_ampo.BatchedEnv": "",
    "sb3_ampo.FlattenStructure": "",
    "sb3_ampo.GridExtractor": "",
    "sb3_ampo.PairExtractor": "",
    "sb3_ampo.CodeExtractor": "",
    "sb3_ampo.mirror_maps.make_mirror_map": "",
    "sb3_ampo.mirror_maps.MirrorMap": "potential inverse project divergence",
    "sb3_ampo.features.StateFeatures": "",
    "sb3_ampo.features.JointFeatures": "value_features",
    "sb3_ampo.export.export_onnx": "",
    "sb3_ampo.zoo.register_algorithms": "",
    "sb3_ampo.zoo.config_path": "",
    "sb3_ampo.exact.TabularMDP": "from_env to_env",
    "sb3_ampo.exact.ampo": "",
    "sb3_ampo.exact.npg": "",
}


def _describe(name: str, thing: Any, level: int) -> str:
    parameters = [
        p for p in inspect.signature(thing).parameters.values() if p.name not in ("self", "unknown") and p.name[0] != "_"
    ]
    shown = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    signature = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(shown))
    text = re.sub(r"^:param (\w+):", r"- `\1`:", inspect.getdoc(thing) or "", flags=re.MULTILINE).replace("``", "`")
    return (
        f"{'#' * level} {name}\n\n`{name.rpartition('.')[2]}{signature}`\n\n{text.replace(chr(10) + '    ', chr(10) + '  ')}\n"
    )


def reference() -> str:
    parts = []
    for name, members in PUBLIC.items():
        thing = resolve_name(name)
        parts += [_describe(name, thing, 2), *(_describe(member, getattr(thing, member), 3) for member in members.split())]
    return "\n".join(parts)


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return " → ".join(map(_cell, value[:2])) + "".join(f", after {wait}" for wait in value[2:])
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:g}"


def _table(header: list[str], rows: dict[str, Any]) -> str:
    lines = [
        header,
        ["---"] * len(header),
        *([f"`{name}`", *map(_cell, row[: len(header) - 1])] for name, row in rows.items()),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rendered(page: Path) -> str:
    """The page, with what stands between each pair of markers written anew."""
    kinds = ["Other actions", "A Box of floats"]
    blocks = {
        "reference": reference,
        "arguments": lambda: _table(["Argument", *kinds], ARGUMENTS),
        "settings": lambda: _table(["Setting", *kinds, "Off"], TUNED),
    }
    pattern = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda block: block[1] + blocks[block[2]]() + block[3], page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(rendered(page), encoding="utf-8")
