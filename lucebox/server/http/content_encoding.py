"""Decompresses a body as it arrives, in pieces so small that its limits hold throughout."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from lucebox.errors import RequestError

COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress", "lz4", "snappy")
PIECE_BYTES = 1 << 17
GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # zlib tells the two apart by their headers.


def decoded(chunks: AsyncIterator[bytes], content_encoding: str) -> AsyncIterator[bytes]:
    """Other names than those of compressions are passed over: some clients give a character set."""
    names = map(str.strip, content_encoding.lower().split(","))
    match [name for name in names if name in COMPRESSIONS]:
        case []:
            return chunks
        case ["gzip" | "x-gzip" | "deflate" as encoding]:
            return _inflated(chunks, encoding)
        case encodings:
            message = f"a body in {', '.join(encodings)} cannot be read: send it plain, or in gzip"
            raise RequestError(message, status=415)


async def _inflated(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(GZIP_OR_ZLIB)
    try:
        async for data in chunks:
            while data:
                if inflater.eof:  # A gzip file may be several, one after another.
                    inflater = zlib.decompressobj(GZIP_OR_ZLIB)
                yield inflater.decompress(data, PIECE_BYTES)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)  # One chunk can hold hundreds of pieces.
    except zlib.error as error:
        raise RequestError(f"the body is not valid {encoding}: {error}") from None
    if not inflater.eof:
        raise RequestError(f"the body is not valid {encoding}: it is cut off")
