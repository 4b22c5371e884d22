"""What is known of a file or an object without reading it."""

import os
import stat
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Status(NamedTuple):
    kind: Literal["file", "directory", "other"]
    size: int = 0
    stamp: str = ""
    """Changes when the file may have."""
    modified: float = 0
    """For an object, by the server's clock."""

    @classmethod
    def of_file(cls, path: str | Path) -> "Status":
        """The change time is in the stamp, to catch copies that keep size and mtime."""
        found = os.stat(path)
        stamp = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"
        if stat.S_ISREG(found.st_mode):
            return cls("file", found.st_size, stamp, found.st_mtime)
        return cls("directory" if stat.S_ISDIR(found.st_mode) else "other")

    @classmethod
    def of_object(cls, size: int, info: dict[str, Any]) -> "Status":
        etag, modified = info["ETag"].strip('"'), info.get("LastModified")
        return cls("file", size, f"{size}:{etag}", modified.timestamp() if modified else 0)
