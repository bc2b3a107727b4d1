"""Searches a llama-server's flags for a faster command, and proves the gain."""
