"""The one loop that runs every model: it batches inputs, runs them, and checks the outputs."""

import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from importlib import import_module
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from embedding_assets.compute.batching import BatchLimit, Encoded, Prepared, Sharing, batches
from embedding_assets.compute.clock import Clock
from embedding_assets.compute.device import Device, Event, is_device_error, is_out_of_memory
from embedding_assets.compute.failures import (
    MOST_FAILURES,
    Failure,
    encoder_at_fault,
    may_come_from_an_input,
)
from embedding_assets.core.errors import DeviceError, NoRoomError, SampleError
from embedding_assets.core.sample import Array, Arrays, Stacked

Tensors: TypeAlias = dict[str, Any]
Batch: TypeAlias = list[tuple[int, Prepared]]
"""Inputs with their positions in a request."""


class Model(ABC):
    """The base class of loaded models, which prepare inputs and run a forward pass.

    `Inference` does the looping, batching, copying and checking.
    """

    libraries: ClassVar[tuple[str, ...]] = ("torch",)
    """The modules that the model's values depend on."""
    most_items: ClassVar[int] = 1024
    """The most items in a batch. More make a GPU no faster, and leave too few batches to
    overlap."""

    def __init__(self, device: Device) -> None:
        self.device = device
        versions = {name: str(import_module(name).__version__) for name in self.libraries}
        self.info: dict[str, Any] = {**device.describe(), "versions": versions}
        """Facts about the model and its device. They are recorded in each segment, and exports read
        them."""
        self.probe_values: list[float] = []
        """Some of the output for a fixed input, which shows whether a library has changed the
        values."""

    @abstractmethod
    def probes(self) -> list[Prepared]:
        """Return ordinary inputs to try the model on, largest first. They can share a batch."""

    @abstractmethod
    def prepare(self, inputs: Sequence[Any]) -> list[Prepared]:
        """Make texts, or the arrays of prepared images, ready for `collate`."""

    @abstractmethod
    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        """Join the inputs into one batch of tensors, on the CPU."""

    @abstractmethod
    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        """Run the model, and return its outputs with the batch dimension first.

        The first output is the main array. The caller casts the outputs to the stored dtype.
        """

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        """Return each item's arrays, from its row of the outputs."""
        return outputs

    def remarks(self, batch: Sequence[Prepared], outputs: Stacked) -> list[str]:
        """Return the remark that the store keeps for each item, such as `truncated`."""
        return [prepared.remark for prepared in batch]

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


def _as_array(output: torch.Tensor) -> Array:
    """NumPy has no bfloat16, and float32 holds the same values."""
    return (output.float() if output.dtype == torch.bfloat16 else output).numpy()


class Inference:
    """Runs one loaded model. Several threads may call `run` at once, which keeps the device busy:
    one thread's batch is collated or checked while another's is on the device."""

    def __init__(
        self, model: Model, dtype: str, batch_size: int | None, sharing: Sharing = "any"
    ) -> None:
        self.model = model
        self.limit = BatchLimit(model.device.batch_tokens, model.most_items, batch_size, sharing)
        self.on_model_thread: Callable[[Callable[[], Any]], Any] = lambda function: function()
        """Runs each forward pass. A server replaces it, to run the pass on the device's thread."""
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._last_good: Batch = []
        self._last_end: Event | None = None
        self._collating = threading.Lock()  # Tokenizers must not be entered by two threads.

    def prepare_texts(self, texts: Sequence[str]) -> Batch:
        """Tokenize the texts, and put the longest first so that batches need little padding."""
        with self._collating:
            prepared = self.model.prepare(texts)
        return sorted(enumerate(prepared), key=lambda entry: -entry[1].tokens)

    def run(
        self, inputs: Batch, names: Sequence[str], since: float = 0
    ) -> Generator[Encoded, None, None]:
        """Encode `inputs` in the order given, and yield each batch's results.

        An input is to blame for an error only if the model then works on another input, and fails
        on this one again. Otherwise the model is at fault, and the error quotes some of `names`.
        The device counts as starved only from the time `since`, when the caller had work for it.
        """
        model, failures = self.model.info["model"], list[Failure]()
        try:
            for batch in batches(inputs, self.limit):
                for result in self._bisected(batch, since):
                    if result.positions or not result.failures[0].place:
                        yield result
                        continue
                    failures += result.failures
                    failed = [names[failure.position] for failure in failures]
                    if len(failures) > MOST_FAILURES:
                        many = f"over {MOST_FAILURES} inputs"
                        raise encoder_at_fault(model, many, failures[0], failed)
            if failures:
                with self._collating:
                    good = self._last_good or [(0, self.model.probes()[-1])]
                if any(failure.place for failure in next(self._bisected(good, since)).failures):
                    raise encoder_at_fault(model, "every input", failures[0], failed)
            for failure in failures:
                yield from self._bisected([e for e in inputs if e[0] == failure.position], since)
        except RuntimeError as error:  # It may come late, and leave the device unusable.
            if not is_device_error(error):
                raise
            cause = str(error).partition("\n")[0]
            raise DeviceError(
                f"The device failed while it ran {model!r} on {self.model.device.target}: {cause}. "
                "Run again. If it fails again, leave it out of `compute.device`; or use "
                "`--device cpu` to find an input that causes the failure."
            ) from error

    def encode(self, inputs: Sequence[Prepared]) -> list[Arrays]:
        """Return each input's arrays, in order. An input that fails raises its `SampleError`."""
        results: dict[int, Arrays] = {}
        longest_first = sorted(enumerate(inputs), key=lambda entry: -entry[1].tokens)
        for encoded in self.run(longest_first, [f"input {n}" for n in range(len(inputs))]):
            for failure in encoded.failures:
                raise failure.reason
            results.update(zip(encoded.positions, encoded.items, strict=True))
        return [results[position] for position in range(len(inputs))]

    def _bisected(self, batch: Batch, since: float) -> Iterator[Encoded]:
        """Run a batch. Split it in halves if the device has no room for it or the model raises."""
        longest = max(prepared.tokens for _, prepared in batch)
        if len(batch) == 1 or self.limit.allows(len(batch), longest):
            try:
                result = self._encoded(batch, longest, since)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the device's tensors.
                if is_out_of_memory(error):
                    if len(batch) == 1:
                        raise NoRoomError(
                            "The device has no room for even one input. Free its memory, or lower "
                            "`precision`, `max_length` or the image size."
                        ) from None
                    self.limit.halve(len(batch), longest)
                    torch.cuda.empty_cache()
                elif is_device_error(error) or not may_come_from_an_input(error):
                    raise
                elif len(batch) == 1:
                    yield Encoded([], [], [], [Failure.from_error(batch[0][0], error)], {})
                    return
            else:
                self._last_good = batch[-1:]
                yield result
                return
        middle = len(batch) // 2
        for half in (batch[:middle], batch[middle:]):
            yield from self._bisected(half, since)

    def _encoded(self, batch: Batch, longest: int, since: float) -> Encoded:
        clock, inputs = Clock(), [prepared for _, prepared in batch]
        with clock.timing("decode"), self._collating:
            tensors = _each_tensor(self.model.collate(inputs), self.model.device.pinned)
        outputs, overflowed, (before, start, end) = self.on_model_thread(
            lambda: self._forward(tensors, len(batch))
        )
        end.synchronize()  # Until then, the copies of the outputs may not have arrived.
        clock.add("model", busy := start.elapsed_time(end) / 1000)
        idle = before.elapsed_time(start) / 1000
        clock.add("starved", max(0, min(idle, time.time() - busy - since)))
        with clock.timing("write"):
            stacked = Stacked({name: _as_array(output) for name, output in outputs.items()})
            self.limit.saw_output(len(batch) * longest, sum(o.nbytes for o in outputs.values()))
            positions = [position for position, _ in batch]
            items, remarks = self.model.finish(inputs, stacked), self.model.remarks(inputs, stacked)
            result = Encoded(positions, items, remarks, [], clock.seconds)
            if all(np.isfinite(array).all() for array in stacked.arrays.values()):
                return result
            return self._only_finite(result, list(outputs), overflowed.numpy())

    @torch.inference_mode()
    def _forward(self, tensors: Tensors, size: int) -> tuple[Tensors, torch.Tensor, list[Event]]:
        """Queue a batch on the device. Returns its outputs, the rows that overflowed, and events
        for the last batch's end and for this batch's start and end."""
        device = self.model.device
        start = device.mark()
        outputs = self.model(tensors)
        # Told apart here, because after the cast an overflow looks like the model's fault.
        overflowed = torch.zeros(size, dtype=torch.bool, device=device.target)
        if self._dtype == torch.float16:
            for output in filter(torch.is_floating_point, outputs.values()):
                largest = output.flatten(1).abs().amax(1)
                overflowed |= largest.isfinite() & (largest > torch.finfo(self._dtype).max)
        # On CUDA a non-blocking copy lands in pinned memory while the next batch runs.
        outputs = {
            name: (output.to(self._dtype) if output.is_floating_point() else output).to(
                "cpu", non_blocking=device.is_cuda
            )
            for name, output in outputs.items()
        }
        overflowed = overflowed.to("cpu", non_blocking=device.is_cuda)
        before, self._last_end = self._last_end or start, device.mark()
        return outputs, overflowed, [before, start, self._last_end]

    def _only_finite(self, result: Encoded, names: list[str], overflowed: Array) -> Encoded:
        """Turn each item that holds NaN or infinity into a failure."""
        sound = Encoded([], items := list[Arrays](), [], [], result.seconds)
        for row, (position, item) in enumerate(zip(result.positions, result.items, strict=True)):
            if all(np.isfinite(item[name]).all() for name in names if name in item):
                sound.positions.append(position)
                items.append(item)
                sound.remarks.append(result.remarks[row])
            else:
                sound.failures.append(Failure(position, self._not_finite(overflowed[row])))
        return sound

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
