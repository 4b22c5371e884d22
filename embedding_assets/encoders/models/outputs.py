"""Takes a pooled vector or a layer's hidden states from a transformer, and skips later layers."""

from typing import Any

import torch

from embedding_assets.compute.inference import Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders.models.checks import agree
from embedding_assets.encoders.models.loading import Tower, vector_in
from embedding_assets.encoders.options import Output, TextOptions


class _Reached(Exception):
    """Ends a forward pass at the layer asked for."""

    def __init__(self, states: Any) -> None:
        self.states: torch.Tensor = states


class Readout:
    """Calls a tower and returns the output that the options ask for, in float32."""

    def __init__(self, name: str, tower: Tower, options: Output, probe: Tensors) -> None:
        """`probe` is a small batch, which is used to test what the model supports."""
        self._tower, self._options = tower, options
        self._stops_early = False
        self._layers = options.layers if isinstance(options, TextOptions) else None
        self.array_name = "embedding" if options.output == "pooled" else "hidden_state"
        with torch.inference_mode():
            if options.wants_own_vector and tower.own_vector(probe) is None:
                raise PipelineError(
                    f"The model {name!r} has no trained pooled output of its own. Set `pooling:` "
                    "to cls, mean or last, or set `output: tokens`."
                )
            if self._layers:
                count = len(tower.module(**probe, output_hidden_states=True).hidden_states)
                for layer in self._layers:
                    _check_layer(name, layer, count)
            elif options.layer != -1:
                self._stop_at_layer(name, probe)

    def _stop_at_layer(self, name: str, probe: Tensors) -> None:
        """Add a hook that ends the forward pass at the wanted layer.

        `hidden_states[k]` is usually the input of block k. If the probe shows otherwise, the hook
        is removed.
        """
        module, layer = self._tower.module, self._options.layer
        states = module(**probe, output_hidden_states=True).hidden_states
        _check_layer(name, layer, len(states))
        depth, index = len(states) - 1, layer % len(states)
        stacks = (m for m in module.modules() if isinstance(m, torch.nn.ModuleList))
        blocks = next((stack for stack in stacks if len(stack) == depth), None)
        if blocks is None or index == depth:
            return

        def stop(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            raise _Reached(
                arguments[0] if arguments else named.get("hidden_states", named.get("x"))
            )

        hook = blocks[index].register_forward_pre_hook(stop, with_kwargs=True)
        self._stops_early = True
        reached = self._states(probe)
        if not isinstance(reached, torch.Tensor) or not agree(
            states[layer], reached, reached.dtype
        ):
            hook.remove()
            self._stops_early = False

    def _states(self, batch: Tensors) -> torch.Tensor:
        module, layer = self._tower.module, self._options.layer
        if self._layers:
            every = module(**batch, output_hidden_states=True).hidden_states
            return torch.cat([every[number] for number in self._layers], -1)
        states: torch.Tensor
        try:
            if layer == -1 or self._stops_early:
                states = module(**batch).last_hidden_state
            else:
                states = module(**batch, output_hidden_states=True).hidden_states[layer]
        except _Reached as reached:
            states = reached.states
        return states

    def __call__(self, batch: Tensors, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return a batch's output. `mask` marks the real tokens of a right-padded batch."""
        options = self._options
        if options.wants_own_vector:
            output: torch.Tensor = self._tower.own_vector(batch).float()
        else:
            output = self._states(batch).float()
            if options.output == "pooled":
                output = _pool(output, options.pooling, mask)
        return scaled(output, options)


class WholePass:
    """Runs all layers of a text model, for the options `pooled` and `projection`.

    These options ask for the model's own vector beside its hidden states, or before its projection.
    """

    def __init__(
        self, tower: Tower, options: TextOptions, end_token: int | None, probe: Tensors
    ) -> None:
        self._module, self._options, self._end_token = tower.module, options, end_token
        name, is_clip = options.model, tower.config.model_type == "clip_text_model"
        if options.projection is not None and (not is_clip or end_token is None):
            raise PipelineError(
                f"`projection` is for a CLIP text model, and {name!r} is a "
                f"{tower.config.model_type}. Check `model:` and `subfolder:`."
            )
        if options.projection and not hasattr(tower.module, "text_projection"):
            raise PipelineError(
                f"The CLIP of {name!r} was saved without its projection, which `projection: true` "
                "needs. Check `model:` and `subfolder:`."
            )
        with torch.inference_mode():
            outputs = tower.module(**probe, output_hidden_states=True)
            _check_layer(name, options.layer, len(outputs.hidden_states))
            if options.projection is None:
                own, found = tower.own_vector(probe), vector_in(outputs)
                if own is None or found is None or not agree(own, found, own.dtype):
                    raise PipelineError(
                        f"The model {name!r} gives no trained vector of its own with its states. "
                        "Remove `pooled: true`; a second entry can compute the vector."
                    )

    def __call__(self, batch: Tensors) -> dict[str, torch.Tensor]:
        options = self._options
        outputs = self._module(**batch, output_hidden_states=options.layer != -1)
        last = outputs.last_hidden_state
        if options.projection is None:
            vector: Any = vector_in(outputs)
        else:
            ends = (batch["input_ids"] == self._end_token).int().argmax(1)
            vector = last[torch.arange(len(last), device=last.device), ends]
            vector = self._module.text_projection(vector) if options.projection else vector
        arrays = {"embedding": vector}
        if options.pooled:
            states = last if options.layer == -1 else outputs.hidden_states[options.layer]
            arrays = {"hidden_state": states, "pooled": vector}
        return {name: scaled(array.float(), options) for name, array in arrays.items()}


def scaled(output: torch.Tensor, options: Output) -> torch.Tensor:
    """Scale vectors to unit length, if `normalize` is set."""
    return torch.nn.functional.normalize(output, dim=-1) if options.normalize else output


def _check_layer(name: str, layer: int, count: int) -> None:
    if not -count <= layer < count:
        raise PipelineError(
            f"The model {name!r} has no layer {layer}. Set `layer` between {-count} "
            f"and {count - 1}."
        )


def _pool(states: torch.Tensor, pooling: str, mask: torch.Tensor | None) -> torch.Tensor:
    if states.ndim == 4:  # A convolutional map, whose positions are its tokens.
        states = states.flatten(2).transpose(1, 2)
    if pooling == "cls":
        return states[:, 0]
    if mask is None:
        return states.mean(1) if pooling == "mean" else states[:, -1]
    if pooling == "last":
        return states[torch.arange(len(states), device=states.device), mask.sum(1) - 1]
    return states.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)
