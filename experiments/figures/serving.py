"""Makes the tables of `experiments.serving`."""

from statistics import geometric_mean, median

from experiments.figures.races import error_text
from experiments.raw import Result, Rows

OURS = "autosched"
PLAIN = "autosched --no-winograd"
FIXED = "autosched for that size"
TITLES = {
    "minilm": "MiniLM",
    "distilbert": "DistilBERT",
    "whisper_encoder": "Whisper-tiny's encoder",
    "dinov2": "DINOv2-small",
    "distilgpt2": "distilgpt2, 128 tokens",
    "unet": "UNet",
    "lstm_500": "LSTM, 500 steps",
    "gru_500": "GRU, 500 steps",
}
_PEERS = ("ONNX Runtime", "OpenVINO")


def _speed_over(race: Result, other: str) -> float:
    """Returns the median over the rounds of the other's time over ours."""
    return median(b / a for a, b in zip(race["ms"][OURS], race["ms"][other], strict=True))


def _fastest(race: Result, peers: tuple[str, ...] = _PEERS) -> str:
    """Returns the fastest of these peers' settings that computes in float32."""
    in_float = (
        name for name in race["ms"] if race.get("precision", {}).get(name, "float32") == "float32"
    )
    return min(
        (name for name in in_float if name.startswith(peers)),
        key=lambda name: _speed_over(race, name),
    )


def _speed(race: Result) -> float:
    return _speed_over(race, _fastest(race))


def _in_order(results: list[Result]) -> list[Result]:
    return sorted(
        results, key=lambda result: (list(TITLES).index(result["name"]), result["threads"])
    )


def _agreement(races: list[Result]) -> str:
    if "same_tokens" in races[0]:
        return "the same tokens" if races[0]["same_tokens"] else "other tokens"
    return error_text(max(race["error"][OURS] for race in races))


def _mean_speed(result: Result) -> str:
    return f"{geometric_mean(map(_speed, result['races'])):.2f}x"


def _mean_plain_speed(result: Result) -> str:
    races = [race for race in result["races"] if PLAIN in race["ms"]]
    speeds = [_speed(race) / _speed_over(race, PLAIN) for race in races]
    return f"{geometric_mean(speeds):.2f}x" if speeds else ""


def speed_rows(results: list[Result]) -> Rows:
    """Returns the headline, with a column for each model."""
    figures = {
        "Speed over the faster peer": _mean_speed,
        "The same with `--no-winograd`": _mean_plain_speed,
    }
    rows: dict[tuple[int, str], dict[str, str]] = {}
    for result in _in_order(results):
        for label, figure in figures.items():
            start = {"threads": str(result["threads"]), "": label}
            row = rows.setdefault((result["threads"], label), start)
            row[TITLES[result["name"]]] = figure(result)
    return list(rows.values())


def detail_rows(results: list[Result]) -> Rows:
    rows = []
    for result in _in_order(results):
        races = result["races"]
        worst = min(races, key=_speed)
        at_worst = f"{_speed(worst):.2f}x at {worst['size']}"
        beside_fixed = [_speed_over(race, FIXED) for race in races if FIXED in race["ms"]]
        gigabytes = result["compile_peak_bytes"] / 1e9
        rows.append(
            {
                "model": TITLES[result["name"]],
                "threads": str(result["threads"]),
                "worst speed over the faster peer": at_worst if len(races) > 1 else "",
                "speed over fixed-size libraries": ", ".join(f"{x:.2f}x" for x in beside_fixed),
                "error": _agreement(races),
                "tuning": f"{result['tune_s']:.0f} s",
                "compiling": f"{result['compile_s']:.0f} s, {gigabytes:.1f} GB",
                "size over the ONNX file": f"{result['size_over_onnx']:.2f}x",
            }
        )
    return rows


def time_rows(results: list[Result]) -> Rows:
    """Returns the milliseconds at each size, with the thread counts side by side."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for result in _in_order(results):
        threads = f"{result['threads']} thread{'s' * (result['threads'] > 1)}"
        for race in result["races"]:
            size = race["size"] if len(result["races"]) > 1 else ""
            row = rows.setdefault(
                (result["name"], size), {"model": TITLES[result["name"]], "size": size}
            )
            for name in (OURS, *_PEERS):
                entry = name if name == OURS else _fastest(race, (name,))
                row[f"{name}, {threads}"] = f"{median(race['ms'][entry]):,.1f}"
    return list(rows.values())
