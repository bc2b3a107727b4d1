"""The palettes as Textual themes."""

from textual.theme import Theme

from tui.palette import DARK, LIGHT

PALETTES = {"dark": DARK, "light": LIGHT}
THEMES = [
    Theme(
        name,
        primary=ink.accent,
        secondary=ink.faint,
        accent=ink.accent,
        warning=ink.warm,
        error=ink.warm,
        foreground=ink.text,
        background=ink.background,
        surface=ink.background,
        panel=ink.shade(ink.faint, 0.5),
        dark=ink is DARK,
    )
    for name, ink in PALETTES.items()
]
