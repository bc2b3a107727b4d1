"""Colours. Groups take Okabe and Ito's hues, which stay apart with every common kind of colour blindness."""

from dataclasses import dataclass
from functools import lru_cache

GROUP_BY_PHASE = {"prefill": "mlp", "decode": "attn", "mixed": "head"}
SHADES = 16  # Few shades mean few styles, which the caches can hold.


@dataclass(frozen=True, eq=False)
class Palette:
    """The colours of one theme, each as "#rrggbb"."""

    background: str
    text: str
    dim: str
    faint: str  # borders and empty parts of bars
    accent: str
    warm: str  # slow, unlikely, or wrong
    groups: dict[str, str]

    def group(self, name: str) -> str:
        return self.groups.get(name, self.dim)

    def phase(self, name: str) -> str:
        """Give the colour of a phase. The phases borrow theirs from three groups that are easily told apart."""
        return self.group(GROUP_BY_PHASE.get(name, "other"))

    def shade(self, colour: str, strength: float) -> str:
        """Fade a colour towards the background. A strength of 1 leaves it as it is."""
        return blend(self.background, colour, round(min(max(strength, 0), 1) * SHADES) / SHADES)


@lru_cache(maxsize=1024)
def blend(start: str, end: str, share: float) -> str:
    """Give the colour that lies this share of the way from one colour to another."""
    channels = zip(bytes.fromhex(start[1:]), bytes.fromhex(end[1:]), strict=True)
    return "#" + bytes(round(a + (b - a) * share) for a, b in channels).hex()


DARK = Palette(
    background="#0f1218",
    text="#d8dee9",
    dim="#8b95a7",
    faint="#363e4e",
    accent="#7fd8c8",
    warm="#ff8a5c",
    groups={
        "attn": "#56b4e9",
        "mlp": "#e69f00",
        "head": "#cc79a7",
        "norm": "#1fb88c",
        "embedding": "#f0e442",
        "sample": "#e0692a",
        "outside": "#a99cf5",
        "other": "#9aa3b2",
    },
)
LIGHT = Palette(
    background="#fafaf7",
    text="#1f2430",
    dim="#5f6878",
    faint="#c9ced6",
    accent="#0b7568",
    warm="#c2410c",
    groups={
        "attn": "#0072b2",
        "mlp": "#a86f00",
        "head": "#b0508a",
        "norm": "#007f5c",
        "embedding": "#77700a",
        "sample": "#c04e00",
        "outside": "#5b4bc4",
        "other": "#6b7280",
    },
)
