"""Programs that measure something. Each runs as ``python -m benchmarks.scripts.NAME``."""
