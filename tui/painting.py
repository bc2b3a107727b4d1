"""Lays out and paints a screen at once.

Left alone, Textual does each on a later tick of its frame timer. A new view is then painted three times: with old
figures, with its focus, and with new figures. There is no public way to hurry it, so the private names are kept here.
"""

from collections.abc import Iterable
from typing import Any

from textual.screen import Screen
from textual.widget import Widget


def lay_out_now(screen: Screen[Any]) -> None:
    """Give every widget the size that the latest changes of style call for, without painting."""
    moved = [widget for widget in screen.walk_children(Widget) if widget._layout_required]
    if not moved or not screen.is_active:
        return
    for widget in moved:
        widget._check_refresh()
    with screen.app.batch_update():
        screen._refresh_layout()


def paint_now(screen: Screen[Any], widgets: Iterable[Widget]) -> None:
    """Send what has changed in these widgets to the terminal. Under a dialog, that is left to Textual."""
    if screen.is_active:
        # A hidden widget among them would make Textual work out the place of every widget again.
        shown = screen._compositor.visible_widgets.keys() & widgets
        screen._compositor.update_widgets(shown)
        screen._compositor_refresh()
