"""Checks llmtop on a real GPU: `python -m scripts.check_gpu LLAMA_SERVER`."""
