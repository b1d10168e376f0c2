"""Makes the tables of the races in INT8 and BF16."""

from statistics import median

import numpy as np

from experiments.figures.races import NO_WINOGRAD, OURS, STOCK_OPENVINO
from experiments.raw import Result, Rows

INT8 = "int8"
BF16 = "bf16"
EXACT_ONNXRUNTIME = "ONNX Runtime, exact"
WRONG = 0.9  # An output with this error has little to do with the right one.
_TITLES = {
    "resnet50": "ResNet-50",
    "resnet18": "ResNet-18",
    "mobilenet_v2": "MobileNetV2",
    "distilbert_128": "DistilBERT, 128",
    "distilbert_384": "DistilBERT, 384",
}
RACED = {INT8: list(_TITLES), BF16: ["resnet50", "distilbert_128", "distilbert_384"]}


def speed_over(result: Result, peers: list[str], who: str = OURS) -> float:
    """Returns the median ratio, round by round, to the peer that it is lowest for."""
    return min(float(np.median(np.divide(result["ms"][peer], result["ms"][who]))) for peer in peers)


def speed_rows(results: list[Result]) -> Rows:
    rows: dict[tuple[int, str], dict[str, str]] = {}
    has_wrong_peer = any(max(result["error"].values()) >= WRONG for result in results)
    blank = dict.fromkeys(map(_title, _ordered(results)), "")
    for result in _ordered(results):
        threads = result["threads"]
        for figure, text in _speeds(result, has_wrong_peer).items():
            row = rows.setdefault((threads, figure), {"threads": str(threads), "": figure, **blank})
            row[_title(result)] = text
    return list(rows.values())


def time_rows(results: list[Result]) -> Rows:
    contenders = max((result["ms"] for result in results), key=len)
    return [
        {
            "threads": str(result["threads"]),
            "": _title(result),
            **{who: _time_and_error(result, who) for who in contenders},
            "trials": f"{result['tuning']['trials']:,}",
        }
        for result in _ordered(results)
    ]


def _title(result: Result) -> str:
    name = str(result["name"])
    return _TITLES.get(name, name)


def _ordered(results: list[Result]) -> list[Result]:
    places = {name: place for place, name in enumerate(_TITLES)}
    return sorted(results, key=lambda r: (r["threads"], places.get(r["name"], len(places))))


def _speeds(result: Result, has_wrong_peer: bool) -> dict[str, str]:
    errors = result["error"]
    peers = [who for who in result["ms"] if not who.startswith(OURS)]
    direct = NO_WINOGRAD if NO_WINOGRAD in result["ms"] else OURS
    ratios = {
        "Speed over the fastest peer": speed_over(result, peers),
        "The same with `--no-winograd`": speed_over(result, peers, direct),
    }
    if has_wrong_peer:
        right = [peer for peer in peers if errors[peer] < WRONG]
        ratios["Speed over the fastest peer whose output is right"] = speed_over(result, right)
    if result["precision"] == BF16:
        # The other peers compute in float32.
        ratios["Error over OpenVINO's"] = errors[OURS] / errors[STOCK_OPENVINO]
    else:
        ratios["Error over the most accurate peer's"] = errors[OURS] / min(map(errors.get, peers))
    cells = {figure: f"{ratio:.2f}x" for figure, ratio in ratios.items()}
    return cells | {"Tuning, s": f"{result['tuning']['wall_s']:.0f}"}


def _time_and_error(result: Result, who: str) -> str:
    if who not in result["ms"]:
        return ""
    ms = median(result["ms"][who])
    return f"{ms:.{2 if ms < 10 else 1}f} ({result['error'][who]:.2g})"
