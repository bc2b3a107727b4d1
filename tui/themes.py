"""The palettes as Textual themes. Panes draw with a palette, and app.tcss takes its colours from the theme."""

from textual.theme import Theme

from llmtop.tui.palette import DARK, LIGHT, Palette


def theme_of(name: str, palette: Palette) -> Theme:
    """Give each of Textual's colour roles, such as `$primary`, one of a palette's colours."""
    return Theme(
        name,
        primary=palette.accent,
        secondary=palette.faint,
        accent=palette.accent,
        warning=palette.warm,
        error=palette.warm,
        foreground=palette.text,
        background=palette.background,
        surface=palette.background,
        panel=palette.shade(palette.faint, 0.5),
        dark=palette is DARK,
    )


PALETTES = {"dark": DARK, "light": LIGHT}  # by the name of their theme
THEMES = [theme_of(name, palette) for name, palette in PALETTES.items()]
