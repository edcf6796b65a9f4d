"""The checksum of TensorBoard's event files, for their writer and their reader."""

import google_crc32c


def masked_crc32c(data: bytes) -> bytes:
    """Return the CRC-32C of `data` as the four masked bytes that a TFRecord file stores."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
