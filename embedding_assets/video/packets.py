"""The index of a video stream's packets, which shows what must be decoded to get a given frame."""

from typing import NamedTuple

import numpy as np

from embedding_assets.core.sample import Array


class PacketIndex(NamedTuple):
    """Maps a video's frames to its packets and keyframes.

    The index works only for formats in which each packet holds one frame and has that frame's time.
    """

    stamps: Array
    """Each packet's presentation time stamp, in the order of the file."""
    keyframes: Array
    """The positions of the packets at which decoding can start."""
    shown: Array
    """The position of each frame's packet, in the order in which the frames are shown."""

    @classmethod
    def of(cls, stamps: Array, is_keyframe: Array, is_hidden: Array) -> "PacketIndex | None":
        """Build the index, or return None if the time stamps cannot be trusted. `is_hidden` marks
        the packets that an edit list hides."""
        keyframes = np.flatnonzero(is_keyframe)
        is_sound = len(keyframes) and (np.diff(stamps[keyframes]) > 0).all()
        if not is_sound or len(np.unique(stamps)) < len(stamps):
            return None
        first = keyframes[0]
        is_shown = ~is_hidden & (stamps >= stamps[first]) & (np.arange(len(stamps)) >= first)
        shown = np.flatnonzero(is_shown)
        return cls(stamps, keyframes, shown[np.argsort(stamps[shown])])

    def needed_for(self, numbers: Array, *, from_the_start: bool) -> Array:
        """Return a mask of the packets to decode for these frames. It ends at the last such packet.

        A frame needs the packets from the last keyframe that is both stored and shown before it.
        """
        ends = self.shown[numbers]
        by_time = self.stamps[self.keyframes].searchsorted(self.stamps[ends], "right")
        by_place = self.keyframes.searchsorted(ends, "right")
        starts = self.keyframes[(np.minimum(by_time, by_place) - 1) * (not from_the_start)]
        steps = np.zeros(ends.max() + 2, int)
        np.add.at(steps, starts, 1)
        np.add.at(steps, ends + 1, -1)
        return np.asarray(steps.cumsum()[:-1] > 0)
