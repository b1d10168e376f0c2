"""Sets up contenders that each decode distilgpt2 greedily, from a prompt and an empty cache."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from experiments import contenders
from experiments.contenders import Subject
from experiments.race import Entry

CACHE = [f"{kind}_{layer}" for layer in range(6) for kind in ("key", "value")]
TOKENS = 128
# "The history of the city goes back to"
_PROMPT = [464, 2106, 286, 262, 1748, 2925, 736, 284]

Step = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]  # It gives logits and the cache.


def decoded(step: Step) -> np.ndarray:
    tokens, fresh = list(_PROMPT), _PROMPT
    cache = [np.zeros((1, 12, 0, 64), np.float32)] * len(CACHE)
    for _ in range(TOKENS):
        inputs = {"input_ids": np.array([fresh]), "attention_mask": np.ones((1, len(tokens)), int)}
        past = {f"past_{name}": array for name, array in zip(CACHE, cache, strict=True)}
        logits, *cache = step(inputs | past)
        fresh = [int(logits[0, -1].argmax())]
        tokens += fresh
    return np.array(tokens)


def with_library(library: Path) -> Entry:
    from autosched import load_model

    model = load_model(library)
    return Entry(lambda: decoded(lambda inputs: list(model(**inputs).values())))


def with_onnxruntime(subject: Subject) -> Entry:
    session = contenders.pinned_session(subject)
    return Entry(lambda: decoded(lambda inputs: session.run(None, inputs)))


def with_openvino(subject: Subject) -> Entry:
    request = contenders.openvino_model(subject, contenders.BEST_OF_OPENVINO).create_infer_request()
    return Entry(lambda: decoded(lambda inputs: request.infer(inputs, True).to_tuple()))


PEERS = {"ONNX Runtime": with_onnxruntime, "OpenVINO": with_openvino}
