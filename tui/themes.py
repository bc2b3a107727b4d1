"""The palettes as Textual themes."""

from textual.theme import Theme

from tui.palette import DARK, LIGHT

PALETTES = {"dark": DARK, "light": LIGHT}
THEMES = [
    Theme(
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
    for name, palette in PALETTES.items()
]
