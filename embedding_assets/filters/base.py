"""What every filter shares."""

from abc import abstractmethod

from embedding_assets.options import Name, Options, Reference
from embedding_assets.store.decisions import Decision
from embedding_assets.store.view import ShardView


class Filter(Options):
    kind: str
    name: Name | None = None
    """Names its score and its reason. Unset, the kind."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def cut(self) -> float | None:
        """The score that parts kept from filtered, to mark on a histogram."""
        return None

    @abstractmethod
    def references(self) -> list[Reference]: ...

    @abstractmethod
    def judge(self, view: ShardView, decision: Decision) -> None:
        """Score one sample that is kept so far, and reject it or some of its captions."""
