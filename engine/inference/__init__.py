"""llmtop's own engine, which runs a model in place of a server: kernels, families, backends and the decode loop."""
