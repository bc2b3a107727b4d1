"""Watches several servers until it is stopped, for the history store and for Prometheus."""
