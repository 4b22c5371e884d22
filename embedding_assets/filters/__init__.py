"""The kinds of filter. Filters read stored arrays, and never run an image model.

To add a kind, subclass a class of `base.py` or `scoring.py` and list it below. Then run
`make reference`, and give it a case in tests/test_code_versions.py.
"""

from embedding_assets.filters.base import Filter
from embedding_assets.filters.caption_similarity import CaptionSimilarity
from embedding_assets.filters.clusters import Clusters
from embedding_assets.filters.diverse import Diverse
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.exclude import Exclude
from embedding_assets.filters.image_size import ImageSize
from embedding_assets.filters.linear_head import LinearHead
from embedding_assets.filters.measured import ImageQuality, Motion
from embedding_assets.filters.prompts import Prompts
from embedding_assets.filters.resembles import Resembles
from embedding_assets.filters.text_length import TextLength
from embedding_assets.filters.top_fraction import TopFraction
from embedding_assets.filters.video_size import VideoSize
from embedding_assets.filters.where import Where

FILTER_KINDS: dict[str, type[Filter]] = {
    "caption_similarity": CaptionSimilarity,
    "clusters": Clusters,
    "diverse": Diverse,
    "duplicates": Duplicates,
    "exclude": Exclude,
    "image_quality": ImageQuality,
    "image_size": ImageSize,
    "linear_head": LinearHead,
    "motion": Motion,
    "prompts": Prompts,
    "resembles": Resembles,
    "text_length": TextLength,
    "top_fraction": TopFraction,
    "video_size": VideoSize,
    "where": Where,
}
