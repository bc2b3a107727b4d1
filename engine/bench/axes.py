"""The axes of a benchmark's matrix. Light to import, since the command line takes its list options from here."""

OURS = ("engine", "library", "delay")  # axes that mean nothing to an outside program
SHARED = ("threads", "depth", "prompt_tokens", "flash_attention", "cache_type", "batch", "gpu_layers")
AXIS_OPTIONS = (*OURS, *SHARED)  # the options that take a list of values
