"""Detects files that must be unpacked or converted before they can be a source, and says how."""

import re
import zipfile
from typing import IO

from embedding_assets.core.errors import PipelineError

_ARCHIVE = re.compile(rb"PK\x03\x04|PK\x05\x06|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd")
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "content.xml", "Index/Document.iwa"}
_NOT_A_TABLE = {
    rb"BZh[1-9]1AY|\xfd7zXZ": "is compressed with bzip2 or xz. Unpack it first",
    rb"(?s).{257}ustar(\x0000|  \x00)": "is a tar. Set `source.kind: webdataset`, or unpack it",
    rb"\x89HDF": "is an HDF5 file. Set `source.kind: hdf5`",
    rb"SQLite format 3\x00|\x80[\x02-\x05]": "is an SQLite or pickle file. Save it as Parquet",
}


def refuse_archive(file: IO[bytes], name: str) -> None:
    """Raise if the file is an archive or a spreadsheet workbook, which no kind of source reads."""
    start = file.read(8)
    if start.startswith(b"\xd0\xcf\x11\xe0") or (
        start.startswith(b"PK\x03\x04") and _is_workbook(file, name)
    ):
        raise PipelineError(f"{name} is a spreadsheet workbook. Save it as CSV UTF-8.")
    if _ARCHIVE.match(start):
        raise PipelineError(
            f"{name} is an archive that cannot be read in place. Unpack it, and give the folder "
            "or table inside as the source."
        )
    file.seek(0)


def refuse_other_than_a_table(file: IO[bytes], name: str) -> None:
    """Raise if a file given as a table is recognisably something else, such as a tar or HDF5."""
    refuse_archive(file, name)
    start = file.read(512)
    for magic, advice in _NOT_A_TABLE.items():
        if re.match(magic, start):
            raise PipelineError(f"{name} {advice}.")
    file.seek(0)


def _is_workbook(file: IO[bytes], name: str) -> bool:
    try:
        return not _WORKBOOK_MEMBERS.isdisjoint(zipfile.ZipFile(file).namelist())
    except zipfile.BadZipFile:
        return not name.lower().endswith(".zip")
