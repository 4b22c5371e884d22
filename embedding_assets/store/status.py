"""The status of a file or an object, which is known without reading its content."""

import os
import stat
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Status(NamedTuple):
    """The kind, size, stamp and modification time of a file or an object."""

    kind: Literal["file", "directory", "other"]
    size: int = 0
    stamp: str = ""
    """A value that changes whenever the file may have changed."""
    modified: float = 0
    """The modification time. For an object, it is by the server's clock."""

    @classmethod
    def of_file(cls, path: str | Path) -> "Status":
        """Stat a local file. The stamp has the ctime, to catch copies that keep size and mtime."""
        found = os.stat(path)
        stamp = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"
        if stat.S_ISREG(found.st_mode):
            return cls("file", found.st_size, stamp, found.st_mtime)
        return cls("directory" if stat.S_ISDIR(found.st_mode) else "other")

    @classmethod
    def of_object(cls, size: int, info: dict[str, Any]) -> "Status":
        etag, modified = info["ETag"].strip('"'), info.get("LastModified")
        return cls("file", size, f"{size}:{etag}", modified.timestamp() if modified else 0)
