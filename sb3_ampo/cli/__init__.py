"""The sb3-ampo command."""
