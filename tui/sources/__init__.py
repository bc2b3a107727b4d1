"""Where records come from: a worker process, or a recording played in time.

`server.py` is the source of `attach` and `run`. It is not imported here, so that other commands start without it.
"""

from llmtop.tui.sources.base import Source
from llmtop.tui.sources.live import Live
from llmtop.tui.sources.replay import Replay

__all__ = ["Live", "Replay", "Source"]
