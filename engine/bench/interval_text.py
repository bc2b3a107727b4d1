"""Writes the confidence interval of a ratio for people to read."""

# An interval's high end ÷ its low end, above which the ends say nothing. Two rounds often give such an interval,
# because Student's t for them is 64.
WIDEST_IN_FIGURES = 100
TOO_WIDE = "too wide to tell"


def interval_text(ends: tuple[float, float] | None, decimals: int = 2) -> str:
    """Returns an interval such as `0.98 to 1.04`. Of a very wide one it says only what can be concluded."""
    if ends is None:
        return "n/a"
    low, high = ends
    if high <= WIDEST_IN_FIGURES * low:
        return f"{low:.{decimals}f} to {high:.{decimals}f}"
    if low > 1:
        return f"{low:.{decimals}f} or more"
    if high < 1:
        return f"{high:.{decimals}f} or less"
    return TOO_WIDE
