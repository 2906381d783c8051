"""The theorems beside what really happens."""
