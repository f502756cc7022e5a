"""Drawing rows of images with their names."""

import textwrap
from pathlib import Path
from typing import NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageFont, ImageOps

from mirepr.files import atomic_write, printable

MAX_ROWS, MAX_COLUMNS = 40, 20
SIDE = 160
_GAP, _LINE_HEIGHT, _FONT_SIZE = 10, 16, 12


class Cell(NamedTuple):
    """A picture above its name and a note. With no picture, the name fills its place."""

    picture: Image.Image | None
    name: str
    note: str = ""


def draw_contact_sheet(rows: list[list[Cell]], path: Path, *, overwrite: bool) -> None:
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), _FONT_SIZE)
    width, height = SIDE + _GAP, SIDE + 2 * _LINE_HEIGHT + _GAP
    sheet = Image.new("RGB", (_GAP + width * max(map(len, rows)), _GAP + height * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            left, top = _GAP + column * width, _GAP + row * height
            draw.rectangle((left, top, left + SIDE - 1, top + SIDE - 1), fill="whitesmoke")
            centre, name = (left + SIDE // 2, top + SIDE // 2), printable(cell.name)
            if cell.picture is None:
                lines = textwrap.fill(name, 20, max_lines=SIDE // _LINE_HEIGHT - 1, placeholder="…")
                draw.multiline_text(centre, lines, "black", font, anchor="mm", align="center")
            else:
                picture = ImageOps.contain(cell.picture, (SIDE, SIDE))
                sheet.paste(picture, (centre[0] - picture.width // 2, centre[1] - picture.height // 2))
                draw.text((left, top + SIDE + 2), _shortened(name, font), "black", font)
            draw.text((left, top + SIDE + 2 + _LINE_HEIGHT), cell.note, "dimgray", font)
    with atomic_write(path, replace=overwrite) as file:
        sheet.save(file, "PNG")


def _shortened(name: str, font: ImageFont.FreeTypeFont) -> str:
    """Without its middle if it is too wide, since the start has the folder and the end tells files apart."""
    kept, text = min(len(name), 60), name
    while font.getlength(text) > SIDE:
        kept -= 1
        text = f"{name[: kept // 2]}…{name[len(name) - (kept - kept // 2) :]}"
    return text
