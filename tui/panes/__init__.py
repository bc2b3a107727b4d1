"""One file for each pane. `tui/views.py` says where they go."""
