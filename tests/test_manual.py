"""Every relative link in the manual leads to a file that exists, and to a heading in it."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parent.parent
DOCS = sorted((CHECKOUT / "docs").glob("*.md"))
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *DOCS]
PARSER = MarkdownIt().enable("table")
TARGET_ATTRIBUTES = {"link_open": "href", "image": "src"}


def link_targets(page: Path) -> list[str]:
    """List where a page's links and pictures lead."""
    targets = []
    for block in PARSER.parse(page.read_text(encoding="utf-8")):
        for token in block.children or []:
            if token.type in TARGET_ATTRIBUTES:
                targets.append(str(token.attrs[TARGET_ATTRIBUTES[token.type]]))
    return targets


def anchors(page: Path) -> set[str]:
    """Spell a page's headings as GitHub does: in lower case, without punctuation, and with hyphens for spaces."""
    blocks = PARSER.parse(page.read_text(encoding="utf-8"))
    headings = [blocks[index + 1].content for index, block in enumerate(blocks) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    """List the relative links whose file or heading is missing."""
    broken = []
    for target in link_targets(page):
        url = urlsplit(target)
        if url.scheme:
            continue
        file = page.parent / unquote(url.path) if url.path else page
        if not file.exists() or (url.fragment and unquote(url.fragment) not in anchors(file)):
            broken.append(target)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page: Path) -> None:
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path: Path) -> None:
    page = tmp_path / "page.md"
    page.write_text(
        "# Sharing with `--redact`\n\n"
        "[good](#sharing-with---redact) [good](page.md) [outside](https://example.com/a.md)\n"
        "![bad](gone.png) [bad](page.md#comment)\n\n"
        "```sh\n# comment\n[code](not-a-link.md)\n```\n"
    )
    assert broken_links(page) == ["gone.png", "page.md#comment"]
