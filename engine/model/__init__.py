"""Finding, reading and converting model files; tokenizers; chat templates."""
