"""Makes screenshots/ from one real run: `python -m scripts.screenshots [MODEL]`.

Needs rsvg-convert, the DejaVu fonts and Pillow.
"""

import asyncio
import io
import subprocess
import tempfile
from html import escape
from pathlib import Path

import click
from PIL import Image
from rich.cells import cell_len
from rich.style import Style
from textual.app import App

import llmtop
from llmtop.tui.app import Dashboard
from llmtop.tui.sources import Replay

CELL_WIDTH, CELL_HEIGHT = 9, 18
VIEWS = {"overview": "1", "layers": "2", "tokens": "3", "roofline": "4", "memory": "5"}
FILM = ",,,,enter,,enter,,escape,escape,a,,0,2,,s,,3,,,4,,5,".split(",")  # noqa: SIM905 (the key before each frame)


def glyph(character: str, x: int, y: int, colour: str, style: Style) -> str:
    """Blocks are drawn as rectangles, which a font would leave gaps between."""
    left = x * CELL_WIDTH
    top = y * CELL_HEIGHT
    code = ord(character)
    if 0x2581 <= code <= 0x258F:
        height = CELL_HEIGHT * min(code - 0x2580, 8) / 8
        width = CELL_WIDTH * min(0x2590 - code, 8) / 8
        box = f'x="{left}" y="{top + CELL_HEIGHT - height}" width="{width}" height="{height}"'
        return f'<rect {box} fill="{colour}" shape-rendering="crispEdges"/>'
    looks = (' font-weight="bold"' if style.bold else "") + (' opacity="0.6"' if style.dim else "")
    return f'<text x="{left}" y="{top + 14}" fill="{colour}"{looks}>{escape(character)}</text>'


def picture(app: App[None]) -> Image.Image:
    backs, fronts = [], []
    for y, strip in enumerate(app.screen._compositor.render_strips()):
        x = 0
        for text, style, _ in strip:
            style = style or Style()
            front, back = (c.get_truecolor().hex if c else "#000" for c in (style.color, style.bgcolor))
            front, back = (back, front) if style.reverse else (front, back)
            corner = f'x="{x * CELL_WIDTH}" y="{y * CELL_HEIGHT}"'
            width = cell_len(text) * CELL_WIDTH
            backs.append(f'<rect {corner} width="{width}" height="{CELL_HEIGHT}" fill="{back}"/>')
            for character in text:
                if character != " ":
                    fronts.append(glyph(character, x, y, front, style))
                x += cell_len(character)
    size = f'width="{app.size.width * CELL_WIDTH}" height="{app.size.height * CELL_HEIGHT}"'
    font = 'font-family="DejaVu Sans Mono" font-size="15"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(backs + fronts)}</svg>'
    png = subprocess.run(["rsvg-convert"], input=svg.encode(), capture_output=True, check=True).stdout
    return Image.open(io.BytesIO(png)).convert("RGB")


async def shoot(
    recording: llmtop.Recording, size: tuple[int, int], keys: list[str], start: int, stride: int
) -> list[Image.Image]:
    """A picture after each key, `stride` steps apart."""
    source, pictures = Replay(recording), []
    app = Dashboard(source)
    source.poll = lambda: None  # type: ignore[method-assign]
    async with app.run_test(size=size) as pilot:
        for number, key in enumerate(keys):
            source.history.arrived = min(start + number * stride, source.history.length)
            await pilot.press(*key.split())
            app.draw()
            await pilot.pause(0.1)
            pictures.append(picture(app))
    return pictures


@click.command()
@click.argument("model", default="demo")
@click.option("--folder", type=Path, default=Path(__file__).parent.parent / "screenshots")
def main(model: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        prompt = "Tell the long story of a lighthouse keeper who measures everything."
        llmtop.profile(
            model, prompt=prompt, tokens=800, temperature=0.7, top_k=40, seed=3, record=f"{scratch}/run.json"
        )
        recording = llmtop.load(f"{scratch}/run.json")
    for size, suffix in (((160, 48), ""), ((80, 24), "-80x24")):
        for name, image in zip(VIEWS, asyncio.run(shoot(recording, size, [*VIEWS.values()], 520, 0)), strict=True):
            image.save(folder / f"{name}{suffix}.png", optimize=True)
    asyncio.run(shoot(recording, (160, 48), ["L"], 520, 0))[0].save(folder / "light.png", optimize=True)
    first, *rest = (
        frame.quantize(255, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        for frame in asyncio.run(shoot(recording, (132, 40), FILM, 220, 20))
    )
    first.save(folder / "llmtop.gif", save_all=True, append_images=rest, duration=800, loop=0, optimize=True)


if __name__ == "__main__":
    main()
