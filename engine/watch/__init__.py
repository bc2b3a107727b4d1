"""Joins the probe, the polls and the meters into one stream of records about a server."""
