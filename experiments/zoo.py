"""Writes the ONNX models that the whole-model experiments use. It needs the `zoo` extra."""

import argparse
import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from experiments.raw import ROOT

# These flags fix the sizes of the models that have dynamic dimensions.
SHAPE_FLAGS = {"minilm": ["--shape", "batch_size=1", "--shape", "sequence_length=128"]}
_DISTILBERT_TOKENS = {"distilbert_128": 128, "distilbert_384": 384}


def resnet50() -> Any:
    """Returns the model with the published weights of microsoft/resnet-50."""
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def resnet18() -> Any:
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    config = ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
    return _calibrated(ResNetForImageClassification(config))


def mobilenet_v2() -> Any:
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    return _calibrated(MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000)))


def _calibrated(model: Any) -> Any:
    """Sets batch norm's statistics from one batch. Untrained ones would let the signal die out."""
    import torch

    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def lstm(path: Path) -> None:
    """Writes an LSTM with eight layers of 256, over eight steps."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.LSTM(256, 256, num_layers=8)
    for name, weights in model.named_parameters():
        if "weight" in name:
            torch.nn.init.normal_(weights, std=0.12)
    _export(model, path, (8, 1, 256))


def minilm(path: Path) -> None:
    """Copies the published ONNX file of Xenova/all-MiniLM-L6-v2."""
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def distilbert(tokens: int, path: Path) -> None:
    """Writes the encoder with the published weights of distilbert/distilbert-base-uncased."""
    import torch
    from transformers import AutoModel

    published = "distilbert/distilbert-base-uncased"
    model = AutoModel.from_pretrained(published, attn_implementation="eager")

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    ids = torch.ones((1, tokens), dtype=torch.int64)
    mask = torch.ones_like(ids)
    mask[0, -1] = 0  # A mask of all ones would be left out of the trace.
    names = ["input_ids", "attention_mask"]
    encoder = Encoder().eval()
    torch.onnx.export(encoder, (ids, mask), path, input_names=names, opset_version=17, dynamo=False)


def _export(model: Any, path: Path, shape: tuple[int, ...] = (1, 3, 224, 224)) -> None:
    import torch

    torch.onnx.export(model.eval(), (torch.randn(shape),), path, opset_version=17, dynamo=False)


def randomized(name: str, path: Path) -> None:
    """Writes a graph from the onnx package with random weights, ending at its logits.

    As it comes, its weights are all one number.
    """
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = model.graph
    rng = np.random.default_rng(0)
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {n.output[0]: given[n.input[0]] for n in graph.node if n.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    if nodes[-1].op_type == "Softmax":
        graph.output[0].name = nodes.pop().input[0]
    unsqueezed = {n.output[0]: n.input[0] for n in nodes if n.op_type == "Unsqueeze"}
    # Multipliers, and batch norm's scales and variances, must lie near 1.
    factors = {unsqueezed.get(n.input[1]) for n in nodes if n.op_type == "Mul"}
    factors |= {n.input[i] for n in nodes if n.op_type == "BatchNormalization" for i in (1, 4)}
    for weights, shape in shapes.items():
        values = rng.standard_normal(shape, dtype=np.float32)
        if len(shape) > 1:
            variance = 2 * shape[0] / values.size if shape[0] > 1 else 2 / shape[-1]
            values *= math.sqrt(variance)
        else:
            centre = 1 if weights in factors else 0
            values = 0.05 * values + centre
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), weights))
    del graph.node[:]
    graph.node.extend(nodes)
    model.ir_version = 7
    onnx.save(model, path)


def exported(name: str, path: Path) -> None:
    from experiments import exports

    getattr(exports, name)(path)


MODELS: dict[str, Callable[[Path], None]] = {
    "resnet50": lambda path: _export(resnet50(), path),
    "resnet50_batch8": lambda path: _export(resnet50(), path, (8, 3, 224, 224)),
    "resnet18": lambda path: _export(resnet18(), path),
    **{
        name: partial(randomized, name)
        for name in (
            "vgg19",
            "squeezenet",
            "shufflenet",
            "densenet121",
            "inception_v1",
            "inception_v2",
        )
    },
    "mobilenet_v2": lambda path: _export(mobilenet_v2(), path),
    "lstm": lstm,
    "minilm": minilm,
    **{name: partial(distilbert, tokens) for name, tokens in _DISTILBERT_TOKENS.items()},
}
_EXPORTED = ("distilbert", "distilgpt2", "whisper_encoder", "dinov2", "unet", "lstm_500", "gru_500")
_WRITERS = MODELS | {name: partial(exported, name) for name in _EXPORTED}


def inputs_of(name: str, onnx_file: Path, seed: int = 0) -> dict[str, np.ndarray]:
    """Returns random inputs for a model that is raced. Tokens are all unmasked."""
    rng = np.random.default_rng(seed)
    if name in _DISTILBERT_TOKENS:
        tokens = rng.integers(1000, 30000, (1, _DISTILBERT_TOKENS[name]))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    graph = onnx.load(onnx_file).graph
    weights = {tensor.name for tensor in graph.initializer}
    (image,) = (entry for entry in graph.input if entry.name not in weights)
    shape = [axis.dim_value for axis in image.type.tensor_type.shape.dim]
    return {image.name: rng.standard_normal(shape, dtype=np.float32)}


def pytorch_model(name: str, onnx_file: Path) -> Any:
    """Returns a model of `benchmark`, with the same layers and weights as its ONNX file."""
    if name == "vgg19":
        return _vgg19(onnx_file)
    builders = {"resnet50": resnet50, "resnet18": resnet18, "mobilenet_v2": mobilenet_v2}
    return builders[name.removesuffix("_batch8")]()


def _vgg19(onnx_file: Path) -> Any:
    import torch
    from torch import nn

    layers = []
    channels = 3
    with torch.device("meta"):  # Their own weights would only be thrown away.
        for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
            for _ in range(depth):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
                channels = width
            layers.append(nn.MaxPool2d(2))
        head = [nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
        model = nn.Sequential(*layers, nn.Flatten(), *head, nn.Linear(4096, 1000))
    graph = onnx.load(onnx_file).graph
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    weights = [torch.tensor(given[name]) for node in products for name in node.input[1:]]
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)), assign=True)
    return model


def model_file(name: str, work: Path) -> Path:
    path = work / "zoo" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_file = path.with_suffix(".part")
        _WRITERS[name](partial_file)
        partial_file.rename(path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--work", type=Path, default=ROOT / "experiments" / "work")
    options = parser.parse_args()
    for model_name in options.names:
        print(model_file(model_name, options.work))
