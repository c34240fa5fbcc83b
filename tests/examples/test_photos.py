"""Deep images, in files that owe nothing to Pillow where it cannot write them."""

import struct
import zlib

import numpy as np
import pytest
from gradloom_examples.resnet50.photos import read_photo

GREY = np.arange(256).reshape(16, 16)
COLOUR = np.dstack([GREY] * 3)


def tiff(data, bits, extra=None):
    """One strip of 16 x 16 pixels, little-endian."""
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: 16, 279: len(data)} | (extra or {})
    entries = b"".join(struct.pack("<HHII", tag, 4 if tag == 273 else 3, 1, tags[tag]) for tag in sorted(tags))
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def scaled(white, dtype="<u2", values=GREY):
    return (values * (white / 255) + 0.5 * (np.dtype(dtype).kind != "f")).astype(dtype).tobytes()


def packed(bits, values):
    return np.packbits((values.reshape(-1, 1) >> np.arange(bits)[::-1]) & 1).tobytes()


FILES = {
    "4 bits": (tiff(packed(4, GREY // 17), 4), GREY // 17 * 17),
    "12 bits": (tiff(packed(12, GREY * 4095 // 255), 12), GREY),
    "12 bits, dim": (tiff(packed(12, GREY // 8 * 16), 12), GREY // 8),
    **{f"{bits} bits in 16": (tiff(scaled(2**bits - 1), 16), GREY) for bits in (8, 10, 12, 14, 16)},
    "16 bits, dim": (tiff(scaled(65535, values=GREY // 20), 16), GREY // 20),
    "declared white": (tiff(scaled(1000), 16, {281: 2000}), GREY // 2),
    "white is zero": (tiff(scaled(65535), 16, {262: 0}), 255 - GREY),
    "signed": (tiff(scaled(32767), 16, {339: 2}), GREY),
    "32 bits": (tiff(scaled(2**32 - 1, "<u4"), 32), GREY),
    "float with overshoot": (tiff(scaled(1.1, "<f4"), 32, {339: 3}), np.minimum(GREY * 1.1, 255)),
    "float with infinity": (tiff(scaled(1, "<f4")[:-4] + struct.pack("<f", np.inf), 32, {339: 3}), GREY),
    "12-bit colour": (tiff(scaled(4095, values=COLOUR), 16, {262: 2, 277: 3}), GREY // 16 * 17),
    "10-bit colour": (tiff(scaled(1023, values=COLOUR), 16, {262: 2, 277: 3}), GREY // 64 * 85),
    "12-bit colour and alpha": (
        tiff(scaled(4095, values=np.dstack([COLOUR, GREY * 0 + 255])), 16, {262: 2, 277: 4, 338: 2}),
        GREY // 16 * 17,
    ),
    "12-bit PGM, dim": (b"P5 16 16 4095 " + scaled(4095, ">u2", GREY // 255), GREY // 255),
}


@pytest.mark.parametrize("name", FILES)
def test_brightness_does_not_depend_on_the_depth(tmp_path, name):
    content, expected = FILES[name]
    (tmp_path / "photo").write_bytes(content)
    found = np.asarray(read_photo(tmp_path / "photo"), int)
    assert np.abs(found - expected[..., None]).max() <= 1


def test_a_guessed_white_is_named(tmp_path, capsys):
    (tmp_path / "photo").write_bytes(FILES["12 bits in 16"][0])
    read_photo(tmp_path / "photo")
    assert "4095 is taken as white" in capsys.readouterr().err


def test_a_deep_png_keeps_its_scale_and_its_transparency(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in (GREY * 16).astype(">u2")))
    chunks = [b"IHDR" + struct.pack(">IIB4x", 16, 16, 16), b"tRNS\0\0", b"IDAT" + rows, b"IEND"]
    (tmp_path / "dim.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    expected = np.where(GREY == 0, 255, np.rint(GREY * 16 / 257))
    np.testing.assert_array_equal(np.asarray(read_photo(tmp_path / "dim.png"))[..., 0], expected)
