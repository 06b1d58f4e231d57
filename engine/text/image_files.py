"""Decode an image file as a viewer would show it."""

from __future__ import annotations

import io
import struct
from contextlib import suppress

from PIL import Image, ImageCms, ImageOps

from engine.errors import UnreadableImage

MAX_PIXELS = 80_000_000
RESAMPLING = Image.Resampling.BICUBIC  # as in Gemma's processor
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def decoded(data: bytes) -> Image.Image:
    """Return the image upright, in RGB, and on white. Of an animation, return the first frame."""
    too_large = UnreadableImage(f"has more than {MAX_PIXELS} pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        # Damaged metadata does not spoil the pixels. Pillow turns them before it rewrites the EXIF.
        with suppress(SyntaxError, struct.error, TypeError, ValueError, AttributeError):
            ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except UnreadableImage:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # a decoder can raise anything on a damaged file
        raise UnreadableImage(f"is damaged: {error}") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip these values instead of scaling them
        image = image.point(lambda value: value / 257 + 0.5)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that it cannot use
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            assert converted
            return converted
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
