"""Where records come from: a worker process, or a recording played in time."""

from tui.sources.base import Source
from tui.sources.live import Live
from tui.sources.replay import Replay

__all__ = ["Live", "Replay", "Source"]
