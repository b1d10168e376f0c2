"""Exports transformers and a UNet from PyTorch, for the zoo. It needs the `zoo` extra.

`dynamo` picks PyTorch's default exporter, and without it the model is traced with TorchScript.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from experiments.decoding import CACHE


class _FirstOutput(nn.Module):
    """Calls a model of Transformers with named arguments, and returns its hidden states."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *tensors: Any) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


class _WithCache(nn.Module):
    """Takes and returns a decoder's cache as plain tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache)
        layers = result.past_key_values.layers
        return result.logits, *(part for layer in layers for part in (layer.keys, layer.values))


class _UNet(nn.Module):
    """Has three levels. It goes up once by bilinear resizing, and twice by ConvTranspose."""

    def __init__(self) -> None:
        super().__init__()
        self.downs = nn.ModuleList([_block(3, 32), _block(32, 64), _block(64, 128)])
        self.middle = _block(128, 256)
        resizing = [nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(256, 128, 1)]
        self.ups = nn.ModuleList(
            [
                nn.Sequential(*resizing),
                nn.ConvTranspose2d(128, 64, 2, stride=2),
                nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1),
            ]
        )
        self.merges = nn.ModuleList([_block(256, 128), _block(128, 64), _block(64, 32)])
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x: Any) -> Any:
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def _block(channels: int, filters: int) -> Any:
    layers = []
    for width in (channels, filters):
        layers += [nn.Conv2d(width, filters, 3, padding=1), nn.GroupNorm(8, filters), nn.SiLU()]
    return nn.Sequential(*layers)


def _export(
    model: Any,
    path: Path,
    inputs: dict[str, Any],
    *,
    dynamo: bool,
    outputs: list[str] | None = None,
    axes: dict[str, dict[int, str]] | None = None,
) -> None:
    """Writes one file. `axes` names the dynamic dimensions of each input."""
    axes = axes or {}
    options: dict[str, Any] = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for name, named in axes.items():
            shapes[inputs[name]] = dict.fromkeys(named, torch.export.Dim.DYNAMIC)
        given = shapes.dynamic_shapes(model, tuple(inputs.values())) if axes else None
        options = {"dynamic_shapes": given}
    program = torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        None if dynamo else path,
        input_names=list(inputs),
        output_names=outputs or ["output"],
        dynamo=dynamo,
        **options,
    )
    if dynamo:
        given_shapes = {entry.name: entry.shape for entry in program.model.graph.inputs}
        pairs = ((given_shapes[n][a], name) for n in axes for a, name in axes[n].items())
        program.rename_axes({symbol.value: name for symbol, name in pairs})
        path.write_bytes(program.model_proto.SerializeToString())


def distilbert(path: Path, *, dynamo: bool = True) -> None:
    """Writes distilbert/distilbert-base-uncased for any `batch` and `length`."""
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    mask = torch.ones((2, 8), dtype=torch.int64)
    mask[0, -1] = 0  # A mask of all ones would be left out of the trace.
    inputs = {"input_ids": torch.ones_like(mask), "attention_mask": mask}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    _export(_FirstOutput(model, list(inputs)), path, inputs, dynamo=dynamo, axes=axes)


def whisper_encoder(path: Path, *, dynamo: bool = True) -> None:
    """Writes the encoder of openai/whisper-tiny, for 30 seconds of sound."""
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": torch.randn(1, 80, 3000)}
    _export(_FirstOutput(model, list(inputs)), path, inputs, dynamo=dynamo)


def dinov2(path: Path, *, dynamo: bool = True) -> None:
    """Writes facebook/dinov2-small, for one image of 224 by 224."""
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    _export(_FirstOutput(model, list(inputs)), path, inputs, dynamo=dynamo)


def distilgpt2(path: Path, *, dynamo: bool = True) -> None:
    """Writes distilbert/distilgpt2 for `length` new tokens after `past` ones, `total` in all."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    mask = torch.ones((1, 8), dtype=torch.int64)
    mask[0, 0] = 0
    cache = {f"past_{name}": torch.randn(1, 12, 5, 64) for name in CACHE}
    inputs = {"input_ids": torch.ones((1, 3), dtype=torch.int64), "attention_mask": mask, **cache}
    axes = {"input_ids": {1: "length"}, "attention_mask": {1: "total"}}
    axes |= {name: {2: "past"} for name in cache}
    outputs = ["logits", *(f"present_{name}" for name in CACHE)]
    _export(_WithCache(model), path, inputs, dynamo=dynamo, outputs=outputs, axes=axes)


def unet(path: Path, *, dynamo: bool = True) -> None:
    """Writes a UNet with random weights, for one image of 128 by 128."""
    torch.manual_seed(0)
    _export(_UNet(), path, {"image": torch.randn(1, 3, 128, 128)}, dynamo=dynamo)


def _recurrent(kind: Any, path: Path) -> None:
    """Writes two layers of 256, over 500 steps."""
    torch.manual_seed(0)
    model = kind(128, 256, num_layers=2)
    _export(model, path, {"sequence": torch.randn(500, 1, 128)}, dynamo=False)


lstm_500 = partial(_recurrent, nn.LSTM)
gru_500 = partial(_recurrent, nn.GRU)
