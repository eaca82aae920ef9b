"""This module draws a predicted step as an SVG picture, with compute and transfers above and memory below."""

from __future__ import annotations

import os

from zcompile import files
from zcompile.planning.simulate import Timeline
from zcompile.planning.trace import Trace
from zcompile.sizes import format_bytes

_LEFT = 80
_WIDTH = 790
_LANE = 26
_TOP = 150
_BOTTOM = 290
_COLOURS = {"forward": "#56b4e9", "backward": "#0072b2", "update": "#999", "gather": "#009e73", "reduce": "#e69f00"}


def draw(path: str | os.PathLike[str], trace: Trace, timeline: Timeline, limit: int | None) -> None:
    with files.replacing(path) as unfinished:  # Several ranks may write at once.
        unfinished.write_text(_svg(trace, timeline, limit), encoding="utf-8")


def _svg(trace: Trace, timeline: Timeline, limit: int | None) -> str:
    seconds = timeline.seconds or 1.0
    # A budget far above the peak would flatten the curve.
    shown = limit if limit and limit <= 2 * timeline.peak else None
    top = max(timeline.peak, shown or 0, 1) * 1.08

    def x(time: float) -> float:
        return round(_LEFT + _WIDTH * time / seconds, 1)

    def y(nbytes: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * nbytes / top, 1)

    def bar(lane: int, start: float, end: float, kind: str) -> str:
        width = max(x(end) - x(start) - 0.4 * bool(lane), 0.3)
        return f'<rect x="{x(start)}" y="{50 + lane * _LANE}" width="{width:.1f}" height="20" fill="{_COLOURS[kind]}"/>'

    title = f"Predicted step: {seconds * 1000:,.0f} ms, of which {timeline.exposed * 1000:,.0f} ms waits for the link"
    parts = [_text(_LEFT, 22, title, size=15)]
    for number, (kind, colour) in enumerate(list(_COLOURS.items())[:3]):
        parts.append(f'<rect x="{_LEFT + 90 * number}" y="33" width="10" height="10" fill="{colour}"/>')
        parts.append(_text(_LEFT + 90 * number + 14, 42, kind))
    for lane, label in enumerate(("compute", "gather", "reduce")):
        parts.append(_text(_LEFT - 8, 64 + lane * _LANE, label, "end"))
    busy: list[tuple[float, float, str]] = []
    for event, (start, end) in zip(trace.events, timeline.compute):
        kind = "update" if event.kind == "update" else "backward" if event.backward else "forward"
        joined = busy and busy[-1][1:] == (start, kind)
        busy.append((busy.pop()[0] if joined else start, end, kind))
    parts += [bar(0, *stretch) for stretch in busy]
    parts += [bar(1 if move.kind == "gather" else 2, move.start, move.end, move.kind) for move in timeline.moves]

    steps = "".join(f"V{y(nbytes)}H{x(end)}" for nbytes, (_, end) in zip(timeline.memory, timeline.compute))
    parts.append(f'<path d="M{_LEFT} {_BOTTOM}{steps}V{_BOTTOM}Z" fill="#e8d5e0" stroke="#a8508a"/>')
    parts += [_text(_LEFT - 8, y(timeline.peak) + 4, format_bytes(timeline.peak), "end")]
    parts += [_text(_LEFT - 8, y(timeline.peak / 2) + 4, "memory", "end"), _text(_LEFT - 8, _BOTTOM, "0", "end")]
    if shown:
        parts.append(f'<path d="M{_LEFT} {y(shown)}h{_WIDTH}" stroke="#222" stroke-dasharray="5 4"/>')
        parts.append(_text(_LEFT + _WIDTH, y(shown) - 5, f"budget: {format_bytes(shown)}", "end"))
    parts += [_text(x(seconds * i / 4), _BOTTOM + 18, f"{seconds * i * 250:,.0f} ms", "middle") for i in range(5)]
    frame = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 910 320" font-family="sans-serif" fill="#222">'
    return "\n".join([frame, '<rect width="910" height="320" fill="#fff"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}">{words}</text>'
