"""The TFRecord frame around each event: its length and its bytes, each with a masked CRC-32C."""

from tensorvitals.core.utils.crc32c import masked_crc32c


def framed(event: bytes) -> bytes:
    length = len(event).to_bytes(8, "little")
    return b"".join((length, masked_crc32c(length), event, masked_crc32c(event)))
