"""Generates texts in batches with a transformers image-text-to-text model, by greedy decoding."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from embedding_assets.compute.batching import Prepared, Sharing
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Tensors
from embedding_assets.core.errors import PipelineError, SampleError, unknown
from embedding_assets.core.hub import quiet
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.captioning import (
    CaptionModel,
    Written,
    as_one_image,
    frames_in,
    gradient,
)
from embedding_assets.encoders.models.checks import agree
from embedding_assets.encoders.models.loading import refuse_missing_weights
from embedding_assets.encoders.models.onednn import speed_up_linear_layers
from embedding_assets.encoders.options import ModelOptions

_NEAR_TIE = 2e-4
"""Two logits this close count as a tie. In float32, batching moves a logit by less than this."""
_BYTES_PER_TOKEN = 16 << 10
"""How many bytes of input cost as much as one token in a batch. A tiled image is far larger than
its token count suggests, and waits in the host's memory."""
_CPU_DISCOUNT = 16
"""Divides an input's cost on a CPU, to allow larger batches. A decoding step reads every weight to
make one token per row, so a CPU also gains from many rows."""
_PADDING_SENSITIVE = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0}
"""Generation settings that look at all of a row's tokens, padding included. Each maps to the value
that turns it off."""


class _Margins(transformers.LogitsProcessor):  # type: ignore[misc]
    """Records the gap between the two best logits at each step, and where the new tokens start."""

    def __init__(self) -> None:
        self.steps: list[torch.Tensor] = []
        self.start = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.start = self.start if self.steps else input_ids.shape[1]
        best, second = scores.topk(2).values.unbind(1)
        self.steps.append(best - second)
        return scores


class ImageTextToText(CaptionModel):
    """A captioning model that `AutoModelForImageTextToText` loads, with its processor."""

    libraries = "torch", "transformers", "PIL"

    def __init__(
        self,
        options: ModelOptions,
        checkpoint: Checkpoint,
        device: Device,
        prompt: str,
        max_new_tokens: int,
        processor_settings: Mapping[str, Any],
        template_settings: Mapping[str, Any],
    ) -> None:
        super().__init__(device)
        folder = checkpoint.folder() / (options.subfolder or "")
        self._model = _load_model(options, folder, device)
        self._processor = _load_processor(options, folder, processor_settings)
        tokenizer = self._tokenizer = copy.deepcopy(self._processor.tokenizer)
        saved = self._model.generation_config
        ends = tokenizer.eos_token_id if saved.eos_token_id is None else saved.eos_token_id
        if self._model.config.model_type == "blip":  # Its `generate` ignores those settings.
            ends = self._model.config.text_config.sep_token_id
        self._ends = [ends] if isinstance(ends, int) else list(ends or ())
        pads = tokenizer.pad_token_id, *self._ends, 0
        self._pad = next(token for token in pads if token is not None)
        saved.pad_token_id, saved.eos_token_id = self._pad, self._ends or None
        self._max_new_tokens = max_new_tokens
        self._takes_padding = all(
            getattr(saved, name, None) in (None, off) for name, off in _PADDING_SENSITIVE.items()
        )
        special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        unasked = [re.escape(token) for token in special if token not in prompt]
        self._unasked = re.compile("|".join(sorted(unasked, key=len, reverse=True)) or "(?!)")
        may_think = "enable_thinking" in str(getattr(self._processor, "chat_template", ""))
        self._template_settings = ({"enable_thinking": False} if may_think else {}) | {
            **template_settings
        }
        self.info["answer_alone"] = True
        self.info["processor"] = type(self._processor.image_processor).__name__
        # The trial costs as much as a few texts, so the store keeps its result.
        trial = "sharing", options.subfolder, processor_settings, self.info
        self.info["sharing"] = checkpoint.fact(trial, self._try_batches) or "none"
        self._takes_padding = self.info["sharing"] == "any"

    def _try_batches(self) -> Sharing | None:
        """Test which inputs may share a batch. Return None if none may, perhaps for lack of memory.

        The test compares the logits of two steps, because equal texts would prove little.
        """
        asked = ("radial", "Describe it."), ("linear", "Describe it."), ("linear", "Say more. " * 3)
        first, other, longer = self.prepare([(_small(gradient(k)), text) for k, text in asked])

        @torch.inference_mode()
        def logits(*batch: Prepared) -> torch.Tensor:
            steps = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True}
            with self.device.exact():
                found = self._generate(self.move(self.collate(batch)), **steps).logits
            return torch.stack(found, 1)[0]

        # In half precision, another batch size alone can round a deep model's row far apart.
        dtype = self.device.dtype
        alone = logits(first) if dtype == torch.float32 else None
        with suppress(Exception):  # It may not take padding, or the device have no room.
            alone = logits(first, first) if alone is None else alone
            if self._takes_padding and agree(alone, logits(first, longer), dtype):
                return "any"
        with suppress(Exception):
            if alone is not None and agree(alone, logits(first, other), dtype):
                return "equal_lengths"
        return None

    def _inputs(self, arrays: Arrays, prompt: str) -> Tensors:
        """Run the processor on one image or video and its prompt.

        Special tokens that the prompt's template lacks are removed, so that a quoted cell cannot
        end the turn or ask for another image.
        """
        while self._unasked.search(prompt):
            prompt = self._unasked.sub(" ", prompt)
        processor, frames = self._processor, frames_in(arrays)
        if getattr(processor, "chat_template", None):
            shown = ({"type": "image", "image": frame} for frame in frames)
            content = [*shown, {"type": "text", "text": prompt}]
            # Cut into tiles, the frames together would not fit the model's context.
            splits = len(frames) > 1 and hasattr(processor.image_processor, "do_image_splitting")
            whole = {"processor_kwargs": {"do_image_splitting": False}} if splits else {}
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **whole,
                **self._template_settings,
            )
        else:
            inputs = processor(
                images=as_one_image(frames), text=prompt or None, return_tensors="pt"
            )
        dtype = self.device.dtype
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()}

    def prepare(self, inputs: Sequence[tuple[Arrays, str]]) -> list[Prepared]:
        try:
            return [self._prepared(self._inputs(*pair)) for pair in inputs]
        except ValueError as error:
            raise SampleError("encoder_error", f"the model's processor raised: {error}") from None

    def _prepared(self, tensors: Tensors) -> Prepared:
        length = tensors["input_ids"].shape[1] if "input_ids" in tensors else 0
        size = sum(tensor.nbytes for tensor in tensors.values())
        cost = max(length + self._max_new_tokens, size // _BYTES_PER_TOKEN)
        padded = _per_token_inputs(tensors) if self._takes_padding else ()
        shape = tuple((n, t.shape[2 if n in padded else 1 :]) for n, t in tensors.items())
        discount = 1 if self.device.is_cuda else _CPU_DISCOUNT
        return Prepared(tensors, -(-cost // discount), shape)

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        """Stack a batch. Prompts are left-padded, so that each row continues from its last
        token."""
        rows = [prepared.inputs for prepared in batch]
        padded = _per_token_inputs(rows[0])
        tensors: Tensors = {"rows": batch}
        for name in rows[0]:
            if name in padded:
                value = self._pad if name == "input_ids" else 0
                each = [row[name][0] for row in rows]
                tensors[name] = torch.nn.utils.rnn.pad_sequence(each, True, value, "left")
            else:
                tensors[name] = torch.cat([row[name] for row in rows])
        return tensors

    def _generate(self, batch: Tensors, **settings: Any) -> Any:
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        inputs = {name: tensor for name, tensor in batch.items() if name != "rows"}
        with quiet("transformers"):
            return self._model.generate(
                **inputs, **greedy, **settings, return_dict_in_generate=True
            )

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        return self.rows_of(self._written(batch))

    def _written(self, batch: Tensors) -> list[Written]:
        """Generate a batch's texts. In float32, a row with a near tie is generated again alone,
        because the batch's rounding could have chosen its token."""
        margins, written = _Margins(), []
        settings = {"max_new_tokens": self._max_new_tokens, "logits_processor": [margins]}
        new = self._generate(batch, **settings).sequences[:, margins.start :].tolist()
        checks_ties = self.device.dtype == torch.float32 and len(new) > 1
        each = zip(batch["rows"], new, torch.stack(margins.steps, 1).cpu(), strict=True)
        for row, tokens, won_by in each:
            end = next((n for n, token in enumerate(tokens) if token in self._ends), len(tokens))
            if (closest := won_by[: min(end + 1, len(tokens))].min()).isnan():
                raise SampleError("not_finite", "the model gave NaN; set `precision: float32`")
            if checks_ties and closest < _NEAR_TIE:
                written += self._written(self.move(self.collate([row])))
            else:
                # A model may force its end token at the limit, and no other token can then win.
                is_cut = end == len(tokens) or (
                    end == self._max_new_tokens - 1 and won_by[end].isinf()
                )
                written.append(Written(self._answer(row, tokens[:end]), bool(is_cut)))
        return written

    def _answer(self, row: Prepared, tokens: list[int]) -> str:
        """Decode the tokens, and remove any `<think>` block, which the prompt may have opened."""
        decode = partial(self._tokenizer.decode, skip_special_tokens=False)
        opening = (
            decode(row.inputs["input_ids"][0, -8:].tolist()) if "input_ids" in row.inputs else ""
        )
        text = opening.rstrip().endswith("<think>") * "<think>" + decode(tokens)
        if "think>" not in text:
            return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
        answer = text.rpartition("</think>")[2].partition("<think>")[0]
        return re.sub(r"</?answer>", "", self._unasked.sub("", answer))


def _small(arrays: Arrays) -> Arrays:
    """Squash an image into a strip, from which a tiling processor cuts few tiles."""
    return {"pixels": arrays["pixels"][::4].copy()}


def _per_token_inputs(tensors: Tensors) -> list[str]:
    """Return the names of the inputs that have an entry for each token of the prompt."""
    shape = tensors["input_ids"].shape if "input_ids" in tensors else None
    return [n for n, t in tensors.items() if t.shape[:2] == shape and "pixel" not in n]


def _load_model(options: ModelOptions, folder: Path, device: Device) -> Any:
    trust = {"trust_remote_code": options.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_known and "AutoModelForImageTextToText" not in getattr(config, "auto_map", {}):
        raise PipelineError(
            f"The model {options.model!r} is a {config.model_type} model, which writes no text. "
            "`generated_texts` needs an image-text-to-text model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype=device.dtype, output_loading_info=True, **trust
    )
    refuse_missing_weights(options.model, list(report["missing_keys"]))
    model.eval().requires_grad_(False).to(device.target)
    speed_up_linear_layers(model, device)
    return model


def _load_processor(options: ModelOptions, folder: Path, settings: Mapping[str, Any]) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(
        folder, trust_remote_code=options.trust_remote_code
    )
    if settings:
        images = processor.image_processor
        for name in settings:
            if not hasattr(images, name):
                raise PipelineError(
                    f"`processor` of {options.model!r}: {unknown('key', name, images.to_dict())}"
                )
        processor.image_processor = type(images).from_dict(images.to_dict() | dict(settings))
    return processor
