"""Runs models and measures them. No terminal code, no printing."""

__version__ = "0.1.0"
