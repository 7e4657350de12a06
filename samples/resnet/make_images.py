"""Fill the sample's image folder: with crops of scikit-image's photos, or with the user's own."""

import argparse
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from quantline import QuantlineError
from quantline.data.listing import list_images

# These come inside the scikit-image package; skimage.data gives each one's credit.
PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "ihc.png",
    "hubble_deep_field.jpg",
    "retina.jpg",
    "camera.png",
    "grass.png",
)
CROPS_PER_PHOTO = 6
PREFIX = "sample_"  # marks the files that this script may replace


def write_crops(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name in PHOTOS:
        with (files("skimage") / "data" / name).open("rb") as stream:
            photo = Image.open(stream).convert("RGB")
        for number in range(CROPS_PER_PHOTO):
            side = int(min(photo.size) * random.uniform(0.45, 1))
            left, top = (int(random.integers(extent - side + 1)) for extent in photo.size)
            crop = photo.resize((256, 256), box=(left, top, left + side, top + side))
            if number % 2:
                crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            crop.save(folder / f"{PREFIX}{Path(name).stem}_{number}.jpg", quality=95)


def copy_photos(source: Path, folder: Path) -> None:
    for number, path in enumerate(list_images(source, limit=100).files):
        shutil.copyfile(path, folder / f"{PREFIX}{number:03}{path.suffix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("photos", type=Path, nargs="?", help="a folder of your own images")
    arguments = parser.parse_args()
    output: Path = arguments.output
    if arguments.photos is None and output.is_dir() and any(output.iterdir()):
        return

    with tempfile.TemporaryDirectory(suffix=".partial", dir=output.parent) as name:
        staged = Path(name) / "images"
        staged.mkdir()
        try:
            copy_photos(arguments.photos, staged) if arguments.photos else write_crops(staged)
        except (QuantlineError, OSError) as error:
            parser.error(str(error))
        made = list(staged.iterdir())
        if output.exists():
            for old in output.glob(f"{PREFIX}*"):
                old.unlink()
            for path in made:
                path.replace(output / path.name)
        else:
            staged.replace(output)
    print(f"Wrote {len(made)} images to {output}")


if __name__ == "__main__":
    main()
