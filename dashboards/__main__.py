"""Writes the dashboards' JSON into the folder beside this file."""

from .boards import BOARDS
from .render import FOLDER, render

for board in BOARDS:
    (FOLDER / f"{board.uid}.json").write_text(render(board), encoding="utf-8")
