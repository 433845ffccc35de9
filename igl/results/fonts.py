"""Draw labels in scripts that matplotlib's default font lacks."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any


def _has_glyph(font_path: Any, character: str) -> bool:
    from matplotlib.font_manager import get_font

    return bool(get_font(font_path).get_char_index(ord(character)))


@cache
def _find_font_family(character: str) -> str | None:
    from matplotlib import font_manager

    for font in font_manager.fontManager.ttflist:
        with suppress(OSError, RuntimeError):  # a font that was removed, or has no outlines
            if _has_glyph(font.fname, character) and not font.name.startswith("Last Resort"):
                return font.name
    return None


@cache
def _warn_once() -> None:
    logging.getLogger(__name__).warning("A label has characters that no installed font has: drawing U+XXXX")


def add_fallback_fonts(texts: Iterable[Any]) -> None:
    """Add installed fonts to matplotlib `texts` for their missing glyphs, or replace those by code points."""
    from matplotlib import font_manager

    for text in texts:
        font = font_manager.findfont(text.get_fontproperties())
        missing = {c for c in text.get_text() if not c.isascii() and not _has_glyph(font, c)}
        for character in sorted(missing):
            if family := _find_font_family(character):
                text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), family])))
            else:
                text.set_text(text.get_text().replace(character, f"<U+{ord(character):04X}>"))
                _warn_once()
