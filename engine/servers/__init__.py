"""Watches the programs that people serve their models with."""
