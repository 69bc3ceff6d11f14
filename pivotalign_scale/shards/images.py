"""From any real image file to clean grey or RGB pixels."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from pivotalign_scale.errors import UserError

MAX_PIXELS = 120_000_000
# Named, because Pillow hands some other formats (EPS) to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"}
JPEG_START = b"\xff\xd8"
JPEG_METADATA = b"\xff\xe1"  # opens the EXIF and XMP segments, either of which can ask for a rotation

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place
warnings.filterwarnings("ignore", message=".*corrupt EXIF")


class BadImage(UserError):
    """These bytes cannot be used as an image. The message is the reason; the caller knows the name."""


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except Image.UnidentifiedImageError as error:
        raise BadImage("not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # damaged files make Pillow raise nearly any type
        raise BadImage(f"damaged image: {error}") from error


def read_header(data: bytes) -> Image.Image:
    """The image with its size and mode known, and nothing decoded yet."""
    with _decoding():
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    return image


def open_image(data: bytes, channels: int = 3, max_side: int | None = None) -> Image.Image:
    """An upright 8-bit L or RGB image, shrunk if its long side passes `max_side`."""
    return clean(read_header(data), channels, max_side)


def clean(image: Image.Image, channels: int, max_side: int | None) -> Image.Image:
    """Decode what `read_header` returned. An image that needs no change comes back as the same object."""
    with _decoding():
        short, long = sorted(image.size)
        if max_side and long > max_side:
            short, long = max(1, round(short * max_side / long)), max_side
            image.draft(None, _oriented(image, short, long))  # JPEG decodes much faster at 1/2, 1/4 or 1/8 size
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        image = _on_white(_eight_bit(image))
        mode = "L" if channels == 1 else "RGB"
        if image.mode != mode:
            image = image.convert(mode)
        if max(image.size) > long:
            image = image.resize(_oriented(image, short, long), Image.Resampling.BILINEAR)
    return image


def _oriented(image: Image.Image, short: int, long: int) -> tuple[int, int]:
    return (long, short) if image.width > image.height else (short, long)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow's own conversion would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    whites = (1, 255, 65535) if image.mode == "F" else (65535,)
    brightest = values.max()
    white = next((white for white in whites if brightest <= white), brightest)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    """Show transparent parts as a viewer does: the colour stored under them is arbitrary."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def decode(data: bytes, channels: int = 3, max_side: int | None = None) -> np.ndarray:
    """`open_image` as a height x width x channels uint8 array, by a faster road for plain JPEGs.

    That road shrinks only by whole eighths, so the long side may fall up to a fifth short of `max_side`.
    """
    pixels = decode_plain_jpeg(data, channels, max_side, fewest_eighths=4)
    return np.atleast_3d(np.array(open_image(data, channels, max_side))) if pixels is None else pixels


def decode_plain_jpeg(
    data: bytes, channels: int | None, max_side: int | None, fewest_eighths: int = 8
) -> np.ndarray | None:
    """The pixels of a sound JPEG that needs no cleaning, else None. No `channels` means its own.

    The decoder can shrink it by eighths at no cost. If `max_side` leaves it fewer than `fewest_eighths`, also None.
    """
    if not data.startswith(JPEG_START) or JPEG_METADATA in data:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        long = max(height, width, 1)
        eighths = min(8, 8 * (max_side or long) // long)
        if height * width > MAX_PIXELS or eighths < fewest_eighths:
            return None
        size = {"min_height": math.ceil(height * eighths / 8), "min_width": math.ceil(width * eighths / 8)}
        if colours == "Gray" and channels != 3:
            return simplejpeg.decode_jpeg(data, "GRAY", **size)
        if colours in ("Gray", "YCbCr") and channels != 1:
            return simplejpeg.decode_jpeg(data, "RGB", **size)
    except (ValueError, KeyError):
        pass  # Pillow forgives more, and words the error if it cannot
    return None
