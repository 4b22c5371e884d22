"""Computes the header of a shard's listing from the outline of its samples."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.sample import Array
from embedding_assets.pipeline.spec import Spec
from embedding_assets.scan.parts import TROUBLED
from embedding_assets.store.samples import ListingFacts
from embedding_assets.store.tables import Header


def listing_version(spec: Spec, digests: Array) -> str:
    """Return a listing's version. It covers the samples, their stamps and locations, not order."""
    return digest_of(spec.source.code_version, digest_bytes(np.sort(digests).tobytes()))


def listing_header(
    spec: Spec, table: pa.Table, digests: Array, flags: Array, blank: Array
) -> Header[ListingFacts]:
    images = (table[name] for name in table.column_names if name.startswith("image:"))
    size = sum(pc.sum(pc.struct_field(refs, "size")).as_py() or 0 for refs in images)
    good, version = len(table) - np.count_nonzero(flags & TROUBLED), listing_version(spec, digests)
    return Header(version, version, ListingFacts(len(table), int(good), size, int(blank.sum())))
