"""Pages and lines of printed text, varied in font, size, contrast and sharpness."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.models.english import sentences

FONT_FOLDER = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSansMono-Bold",
    "DejaVuSerif",
    "DejaVuSerif-Bold",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralBol",
)

Colour = tuple[int, ...]


class Typesetter:
    """Every call uses up fresh sentences, so no two images share their text's source."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._sentences = sentences(seed)
        self._used = 0

    def page(self, side: int) -> np.ndarray:
        paper, ink = self._colours()
        image = Image.new("RGB", (side, side), paper)
        top = int(self._random.integers(8, 40))
        while True:
            font = self._font(14, 34)
            left = int(self._random.integers(8, side // 4))
            for _ in range(self._random.integers(1, 6)):
                if top + 1.3 * font.size > side:
                    return self._photograph(image)
                text = self._phrase(font, (side - left - 8) * self._random.uniform(0.6, 1))
                ImageDraw.Draw(image).text((left, top), text, ink, font)
                top += round(font.size * self._random.uniform(1.4, 1.8))
            top += int(self._random.integers(4, 40))

    def line(self, height: int, max_width: int) -> tuple[np.ndarray, str]:
        """One line, cropped as a detector would and scaled to `height`; and its text."""
        paper, ink = self._colours()
        font = self._font(20, 48)
        margin = round(font.size * self._random.uniform(0.1, 0.25))
        drawn_height = font.size + 2 * margin
        text = self._phrase(font, max_width * drawn_height / height - 2 * margin)
        image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, drawn_height), paper)
        ImageDraw.Draw(image).text((margin, drawn_height / 2), text, ink, font, anchor="lm")
        width = min(max_width, round(image.width * height / drawn_height))
        return self._photograph(image.resize((width, height), Image.Resampling.BILINEAR)), text

    def _font(self, smallest: int, largest: int) -> ImageFont.FreeTypeFont:
        path = FONT_FOLDER / f"{self._random.choice(FONTS)}.ttf"
        size = int(self._random.integers(smallest, largest + 1))
        return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)

    def _phrase(self, font: ImageFont.FreeTypeFont, room: float) -> str:
        """The longest run of words that fits, from a random point in the next sentence."""
        words: list[str] = []
        while not words:
            words = self._sentences[self._used % len(self._sentences)].split()
            self._used += 1
            words = words[self._random.integers(len(words) // 2) :]
            while words and font.getlength(" ".join(words)) > room:
                words.pop()
        return " ".join(words)

    def _colours(self) -> tuple[Colour, Colour]:
        light = self._random.integers(190, 241) + self._random.integers(-15, 16, 3)
        dark = self._random.integers(15, 91) + self._random.integers(-15, 16, 3)
        paper, ink = (dark, light) if self._random.random() < 0.2 else (light, dark)
        return tuple(paper.tolist()), tuple(ink.tolist())

    def _photograph(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(self._random.uniform(0, 0.7))))
        noise = self._random.normal(0, self._random.uniform(0, 4), pixels.shape)
        return np.clip(np.rint(pixels + noise), 0, 255).astype(np.uint8)
