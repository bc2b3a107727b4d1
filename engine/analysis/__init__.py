"""Pure functions from steps to figures."""
