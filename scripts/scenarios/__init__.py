"""Makes up traffic and faults from a seed, and plays them on a real llama-server."""
