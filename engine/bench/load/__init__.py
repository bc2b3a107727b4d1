"""Sends a load of streaming requests to a server, and measures it as a client does."""
