"""Every Python example in the README and the manual runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import rendered

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "rl_zoo3" in code:  # it reads the command line, and changes Gymnasium for the whole process
        subprocess.run([sys.executable, "-c", code, "-n", "64", "--eval-freq", "-1"], check=True, capture_output=True)
        return
    exec(compile(code, "example", "exec"), {"__name__": "example"})


def test_every_link_leads_to_a_file():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_link_to_a_section_leads_to_a_heading():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                page.name,
                anchor,
            )


def test_the_generated_parts_are_up_to_date():
    stale = [page.name for page in (ROOT / "docs").glob("*.md") if rendered(page) != page.read_text(encoding="utf-8")]
    assert not stale, "run `make docs`"
