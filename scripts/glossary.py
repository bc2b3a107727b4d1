"""Writes docs/glossary.md from the words of the dashboard's help: python -m scripts.glossary"""

from pathlib import Path

from llmtop.tui.glossary import MEANINGS

PATH = Path(__file__).parent.parent / "docs" / "glossary.md"
OPENING = """\
# Glossary

<!-- Generated from tui/glossary.py by `python -m scripts.glossary`. -->

In the dashboard, `?` shows these explanations for the focused pane. [How each figure is measured](measuring.md) gives
the methods.

| term | meaning |
|---|---|
"""


def page() -> str:
    """Give the glossary as Markdown, in alphabetical order."""
    rows = [f"| `{term}` | {MEANINGS[term]} |\n" for term in sorted(MEANINGS, key=str.casefold)]
    return OPENING + "".join(rows)


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
