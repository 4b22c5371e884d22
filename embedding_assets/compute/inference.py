"""The one loop that feeds every model: prepare ahead, run, and write behind."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from importlib import import_module
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import torch

from embedding_assets.compute.batching import BatchLimit, Prepared, Sharing, batches
from embedding_assets.compute.clock import Clock
from embedding_assets.compute.device import Device, is_out_of_memory
from embedding_assets.compute.failures import (
    MOST_FAILURES,
    Failure,
    encoder_at_fault,
    may_come_from_an_input,
)
from embedding_assets.compute.threads import read_ahead
from embedding_assets.core.errors import EmbeddingAssetsError, NoRoomError, SampleError
from embedding_assets.core.sample import Arrays

T = TypeVar("T")
Tensors: TypeAlias = dict[str, Any]
Batch: TypeAlias = list[tuple[T, Prepared]]


class Model(ABC):
    """A loaded model. Looping, batching, copying and checking are not its concern."""

    libraries: ClassVar[tuple[str, ...]] = ("torch",)
    """The modules that its values depend on."""
    most_items: ClassVar[int] = 1024
    """In a batch. More make a GPU no faster, and leave a shard too few batches to overlap."""

    def __init__(self, device: Device) -> None:
        self.device = device
        versions = {name: str(import_module(name).__version__) for name in self.libraries}
        self.info: dict[str, Any] = {**device.describe(), "versions": versions}
        """Recorded in each segment, and read by exports."""

    @abstractmethod
    def probes(self) -> list[Prepared]:
        """Ordinary inputs that can share a batch, the largest first, to try the model on."""

    @abstractmethod
    def prepare(self, inputs: Sequence[Any]) -> list[Prepared]:
        """Texts, or the arrays of an image's preparation, made ready for `collate`."""

    @abstractmethod
    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        """One batch, on the CPU."""

    @abstractmethod
    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        """Outputs that are cast to the stored dtype, batch first. The first is the main array."""

    def finish(self, prepared: Prepared, outputs: Arrays) -> Arrays:
        """One item's arrays, from its row of the outputs."""
        return outputs

    def remark(self, prepared: Prepared, outputs: Arrays) -> str:
        """What the receipt notes of that item."""
        return prepared.remark

    @torch.inference_mode()
    def __call__(self, batch: Tensors) -> dict[str, torch.Tensor]:
        with self.device.exact():
            return self.forward(self.move(batch))

    def move(self, batch: Tensors) -> Tensors:
        return _each_tensor(batch, lambda t: t.to(self.device.target, non_blocking=t.is_pinned()))


def _each_tensor(batch: Tensors, change: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
    return {
        name: change(value) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }


class _Result(NamedTuple):
    """A batch's outputs. On CUDA they are valid only once `end` has passed."""

    batch: Batch[Any]
    outputs: dict[str, torch.Tensor]
    overflowed: torch.Tensor
    start: Any = None
    end: Any = None


Results: TypeAlias = Generator[_Result | Failure, None, None]


class Inference:
    """Runs one model, for as many shards as it is kept."""

    def __init__(
        self, model: Model, dtype: str, batch_size: int | None, sharing: Sharing = "any"
    ) -> None:
        self.model = model
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._limit = BatchLimit(model.device.batch_tokens, model.most_items, batch_size, sharing)
        self._last_good: Batch[Any] = []
        self._collating = threading.Lock()  # Tokenizers must not be entered by two threads.
        self._in_forward, self._last_end = False, None

    def is_running(self) -> bool:
        """Whether the device is at work on one of its batches."""
        end: Any = self._last_end
        return self._in_forward or (end is not None and not end.query())

    def prepare(self, texts: Sequence[str]) -> list[Prepared]:
        """`Model.prepare`, while another shard's batches may be collated."""
        with self._collating:
            return self.model.prepare(texts)

    def run(
        self,
        inputs: Iterable[tuple[T, Prepared]],
        deliver: Callable[[T, Arrays | SampleError, str], None],
        clock: Clock,
        name: Callable[[T], str] = str,
        hand_over: Callable[[Results], Results] = lambda results: results,
    ) -> Generator[int, None, None]:
        """Encode `inputs`, yielding the size of each batch once it has been delivered.

        `inputs` is advanced on another thread. `deliver` is called with each input's label, its
        arrays (or why there are none) and its remark. `name` gives a label as the user knows it,
        for the error that ends the call when the model itself is at fault. `hand_over` may move
        the forward passes to another thread; it is called once the first batch is ready.
        """

        def collated() -> Iterator[tuple[Batch[T], Tensors | None]]:
            for batch in batches(inputs, self._limit):
                tensors = None
                with suppress(Exception):  # It is raised again where the batch can be bisected.
                    tensors = self._collate(batch, clock)
                yield batch, tensors

        def forwarded() -> Generator[_Result | Failure | None, None, None]:
            with closing(read_ahead(collated(), 2)) as ready:
                first = list(islice(ready, 1))
                yield None
                yield from self._results(chain(first, ready), clock, name)

        try:
            next(waiting := forwarded())
            with closing(hand_over(cast(Results, waiting))) as results:
                for result in results:
                    if isinstance(result, Failure):
                        deliver(result.label, result.reason(), "")
                    else:
                        self._deliver(result, deliver, clock)
                    yield 1 if isinstance(result, Failure) else len(result.batch)
        except torch.AcceleratorError as error:  # It comes late, and leaves the device unusable.
            cause = str(error).partition("\n")[0]
            raise EmbeddingAssetsError(
                f"The device failed while it ran {self.model.info['model']!r}: "
                f"{cause}. Run again. If it fails again, `--device cpu` "
                "finds the input that causes it."
            ) from error

    def encode(self, inputs: Sequence[Prepared]) -> list[Arrays]:
        """Each input's arrays, in their order. An input that fails raises its `SampleError`."""
        results: dict[int, Arrays] = {}

        def deliver(position: int, result: Arrays | SampleError, remark: str) -> None:
            if isinstance(result, SampleError):
                raise result
            results[position] = result

        longest_first = sorted(enumerate(inputs), key=lambda entry: -entry[1].tokens)
        list(self.run(longest_first, deliver, Clock(), "input {}".format))
        return [results[position] for position in range(len(inputs))]

    def _collate(self, batch: Batch[T], clock: Clock) -> Tensors:
        with clock.timing("decode"), self._collating:
            tensors = self.model.collate([prepared for _, prepared in batch])
            if self.model.device.is_cuda:
                tensors = _each_tensor(tensors, lambda tensor: tensor.pin_memory())
        return tensors

    def _results(
        self,
        ready: Iterator[tuple[Batch[T], Tensors | None]],
        clock: Clock,
        name: Callable[[T], str],
    ) -> Results:
        """An input is to blame only if the model then works on another, and it fails once more."""
        model = self.model.info["model"]
        failures: list[Failure] = []
        while True:
            with clock.timing("starved"):
                upcoming = next(ready, None)
            if upcoming is None:
                break
            for result in self._bisected(*upcoming, clock):
                if isinstance(result, _Result):
                    yield result
                    continue
                failures.append(result)
                if len(failures) > MOST_FAILURES:
                    raise encoder_at_fault(model, f"over {MOST_FAILURES} inputs", failures, name)
        if failures:
            good = self._last_good or [(None, self.model.probes()[-1])]
            if isinstance(next(self._bisected(good, None, clock)), Failure):
                raise encoder_at_fault(model, "every input", failures, name)
        for label, prepared, _ in failures:
            yield from self._bisected([(label, prepared)], None, clock)

    def _bisected(
        self, batch: Batch[T], tensors: Tensors | None, clock: Clock
    ) -> Iterator[_Result | Failure]:
        """Run a batch; in halves, if the device has no room for it or the model raises."""
        longest = max(prepared.tokens for _, prepared in batch)
        if len(batch) == 1 or self._limit.allows(len(batch), longest):
            try:
                result = self._forward(batch, tensors or self._collate(batch, clock), clock)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the device's tensors.
                if is_out_of_memory(error):
                    if len(batch) == 1:
                        raise NoRoomError(
                            "The device has no room for even one input. Free its memory, or lower "
                            "`precision`, `max_length` or the image size."
                        ) from None
                    self._limit.halve(len(batch), longest)
                    torch.cuda.empty_cache()
                elif isinstance(error, torch.AcceleratorError) or not may_come_from_an_input(error):
                    raise
                elif len(batch) == 1:
                    yield Failure(*batch[0], error)
                    return
            else:
                self._last_good = batch[-1:]
                size = sum(output.nbytes for output in result.outputs.values())
                self._limit.saw_output(len(batch) * longest, size)
                yield result
                return
        middle = len(batch) // 2
        for half in (batch[:middle], batch[middle:]):
            yield from self._bisected(half, None, clock)

    @torch.inference_mode()
    def _forward(self, batch: Batch[T], tensors: Tensors, clock: Clock) -> _Result:
        device = self.model.device
        start = device.mark()
        with self._running(), nullcontext() if start else clock.timing("model"):
            outputs = self.model(tensors)
            # Told apart here, because after the cast an overflow looks like the model's fault.
            overflowed = torch.zeros(len(batch), dtype=torch.bool, device=device.target)
            if self._dtype == torch.float16:
                for output in outputs.values():
                    largest = output.flatten(1).abs().amax(1)
                    overflowed |= largest.isfinite() & (largest > torch.finfo(self._dtype).max)
            # On CUDA a non-blocking copy lands in pinned memory while the next batch runs.
            outputs = {
                name: output.to(self._dtype).to("cpu", non_blocking=device.is_cuda)
                for name, output in outputs.items()
            }
            overflowed = overflowed.to("cpu", non_blocking=device.is_cuda)
            self._last_end = device.mark()
        return _Result(batch, outputs, overflowed, start, self._last_end)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._in_forward = True
        try:
            yield
        finally:
            self._in_forward = False

    def _deliver(
        self, result: _Result, deliver: Callable[[T, Arrays | SampleError, str], None], clock: Clock
    ) -> None:
        if result.end is not None:
            result.end.synchronize()
            clock.add("model", result.start.elapsed_time(result.end) / 1000)
        with clock.timing("write"):
            outputs = {name: output.numpy() for name, output in result.outputs.items()}
            for row, (label, prepared) in enumerate(result.batch):
                own = {name: output[row] for name, output in outputs.items()}
                arrays = self.model.finish(prepared, own)
                if all(np.isfinite(arrays[name]).all() for name in outputs):
                    deliver(label, arrays, self.model.remark(prepared, own))
                else:
                    deliver(label, self._not_finite(bool(result.overflowed[row])), "")

    def _not_finite(self, overflowed: bool) -> SampleError:
        if overflowed:
            return SampleError("not_finite", "a value overflows float16; set `dtype: float32`")
        precision = self.model.info["precision"]
        remedy = (
            "set `model` to sound weights, or check the input and `transform`"
            if precision == "float32"
            else "set `precision: float32`"
        )
        return SampleError("not_finite", f"the model gave NaN or infinity in {precision}; {remedy}")
