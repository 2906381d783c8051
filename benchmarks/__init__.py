"""Scripts and settings behind the published figures."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results"
