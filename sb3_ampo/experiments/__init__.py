"""Training runs from plain data, sweeps over them, and their statistics and reports."""
