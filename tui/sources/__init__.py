"""Where records come from: a worker process, or a recording played in time.

`server.py` is the source of `attach` and `run`. It is not imported here, so that other commands start without it.
"""

from tui.sources.base import Source
from tui.sources.live import Live
from tui.sources.replay import Replay

__all__ = ["Live", "Replay", "Source"]
