"""The history store: what a monitor saw, summed by the minute, and how a span of it becomes a recording again."""
