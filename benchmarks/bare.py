"""A build's calls to libraries, with no work between them: the floor of its hold on the GIL.

It reads the footers and the bytes and decompresses the pages, once for the fit and once to bin. It then checksums
and writes files as large as the store's. Where pages and fields lie is found beforehand, without coltile.
"""

import shutil
from itertools import pairwise
from pathlib import Path

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from benchmarks.harness import DATA

READ_BYTES = 8 << 20


def chunk_ranges(metadata, group):
    for chunk in map(metadata.row_group(group).column, range(metadata.num_columns)):
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        yield range(start, start + chunk.total_compressed_size)


def compressed_pages(data, span):
    """The start and the stop of each in a span of a file, and its size once decompressed."""
    from fastparquet.cencoding import NumpyIO, ThriftObject

    stream = NumpyIO(data[span.start : span.stop])
    while stream.tell() < len(span):
        header = ThriftObject.from_buffer(stream, "PageHeader")
        start, second = stream.tell(), header.data_page_header_v2
        levels = second.definition_levels_byte_length if second else 0
        if not second or second.is_compressed is not False:
            yield start + levels, start + header.compressed_page_size, header.uncompressed_page_size - levels
        stream.seek(start + header.compressed_page_size)


def reads_of(path):
    """The footer, and runs of a row group's chunks, each with its compressed pages."""
    metadata, data, spans = pq.read_metadata(path), np.fromfile(path, np.uint8), []
    for group in range(metadata.num_row_groups):
        first, *others = chunk_ranges(metadata, group)
        spans.append(first)
        for chunk in others:
            joined = range(spans[-1].start, chunk.stop)
            spans[-1:] = [joined] if len(joined) <= READ_BYTES else [spans[-1], chunk]
    footer = range(len(data) - 8 - metadata.serialized_size, len(data) - 8)
    return [(footer, []), *((span, list(compressed_pages(data, span))) for span in spans)]


def field_ends(path):
    return pa.ipc.open_file(path).get_batch(0)["checksums"].values.to_pylist()[::2]


class BareBuild:
    """Of a folder of Snappy files, which has been built as `store`."""

    def __init__(self, source, store):
        self.reads = {path: reads_of(path) for path in Path(source).glob("*.parquet")}
        self.parts = [(path.stat().st_size, field_ends(path)) for path in Path(store).glob("*/*.arrow")]
        sizes = READ_BYTES, 2 * READ_BYTES, max(size for size, _ in self.parts)
        self.raw, self.bodies, self.part = (np.ones(size, np.uint8).data for size in sizes)
        self.folder = DATA / "bare"

    def clear(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()

    def run(self):
        for path, reads in [*self.reads.items()] * 2:
            self.read(path, reads)
        for number, (size, ends) in enumerate(self.parts):
            for start, stop in pairwise([0, *ends]):
                xxhash.xxh3_64_intdigest(self.part[start:stop])
            with open(f"{self.folder}/{number}", "wb", buffering=0) as file:
                file.write(self.part[:size])

    def read(self, path, reads):
        with open(path, "rb", buffering=0) as file:
            for span, pages in reads:
                file.seek(span.start)
                file.readinto(self.raw[: len(span)])
                at = 0
                for start, stop, size in pages:
                    at += cramjam.snappy.decompress_raw_into(self.raw[start:stop], self.bodies[at : at + size])
