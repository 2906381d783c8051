"""The scoreboard: its tasks, its runs and its report."""
