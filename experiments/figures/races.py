"""Makes the tables of the races: against the vendor libraries, and against MetaSchedule."""

from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

from experiments.race import ALL_CORES, FLOAT32, ONE_CORE, cores_seen
from experiments.raw import Result, Rows

OURS = "autosched"
NO_WINOGRAD = "autosched --no-winograd"
STOCK_OPENVINO = "OpenVINO as it comes"
TITLES = {
    "kernels": "ResNet-50's kernels",
    "resnet50": "ResNet-50",
    "resnet18": "ResNet-18",
    "vgg19": "VGG-19",
    "mobilenet_v2": "MobileNetV2",
    "resnet50_batch8": "ResNet-50, batch 8",
}

Race = Mapping[str, Any]


def by_threads(results: Iterable[Result]) -> dict[int, list[Result]]:
    """Returns the results of `benchmark` for each thread count, in the order of the titles."""
    grouped: dict[int, list[Result]] = {}
    for result in sorted(results, key=lambda r: (r["threads"], list(TITLES).index(r["name"]))):
        grouped.setdefault(result["threads"], []).append(result)
    return grouped


def total_ms(result: Result, who: str) -> float:
    """Returns a contender's median time, summed over a list's kernels with their counts."""
    return sum(race["count"] * median(race["ms"][who]) for race in result["races"])


def fastest_peer_ms(result: Result, library: str = "") -> float:
    """Returns the time of the fastest float32 peer, or form of one library, for each kernel."""
    return sum(race["count"] * _fastest_peer(race, library)[0] for race in result["races"])


def precision_of(result: Result, who: str) -> str:
    return str(result["races"][0]["precision"][who])


def speed_rows(results: list[Result]) -> Rows:
    grouped = by_threads(results)
    blank = {TITLES[result["name"]]: "" for group in grouped.values() for result in group}
    rows = []
    for threads, group in grouped.items():
        columns = {TITLES[result["name"]]: _speeds(result) for result in group}
        for figure in _speeds(group[0]):
            cells = {title: speeds[figure] for title, speeds in columns.items()}
            rows.append({"threads": str(threads), "": figure, **blank, **cells})
    return rows


def time_rows(results: list[Result]) -> Rows:
    contenders = max((result["races"][0]["ms"] for result in results), key=len)
    rows = []
    for threads, group in by_threads(results).items():
        for result in group:
            cells = {who: _time_and_error(result, who) for who in contenders}
            rows.append({"threads": str(threads), "": TITLES[result["name"]], **cells})
    return rows


def closest_kernel_rows(results: list[Result]) -> Rows:
    rows = []
    for result in results:
        speeds = []
        for race in result["races"]:
            ms, peer = _fastest_peer(race)
            speeds.append((ms / median(race["ms"][OURS]), race["name"], peer))
        slowest = (f"{name}: {speed:.2f}x {peer}" for speed, name, peer in sorted(speeds)[:3])
        losses = sum(speed < 1 for speed, _, _ in speeds)
        rows.append(
            {
                "threads": str(result["threads"]),
                "kernels that lose": f"{losses} of {len(speeds)}",
                "the three slowest, beside their fastest peers": "; ".join(slowest),
            }
        )
    return rows


def tuning_rows(results: list[Result]) -> Rows:
    return [_tuning_row(result) for group in by_threads(results).values() for result in group]


def metaschedule_rows(results: list[Result]) -> Rows:
    rows = []
    for result in results:
        race = result["race"]
        ours_ms = median(race["ms"][OURS])
        for who, tuning in result["tuning"].items():
            theirs = "search_s" in tuning
            ms = median(race["ms"][who])
            rows.append(
                {
                    "kernel": result["name"],
                    "threads": str(result["threads"]),
                    "tuner": "MetaSchedule" if theirs else who,
                    "trials": f"{tuning['trials']:,}",
                    "timed out": str(tuning["timed_out"]) if theirs else "",
                    "failed": str(tuning["failed"]) if theirs else "",
                    "tuning, s": f"{tuning['search_s' if theirs else 'wall_s']:,.0f}",
                    "ms (error)": f"{ms:.3f} ({error_text(race['error'][who])})",
                    "time over autosched's": f"{ms / ours_ms:.2f}x",
                }
            )
    return rows


def error_text(error: float) -> str:
    return f"{error:.0e}".replace("e-0", "e-") if error else "0"


def _fastest_peer(race: Race, library: str = "") -> tuple[float, str]:
    return min(
        (median(ms), who)
        for who, ms in race["ms"].items()
        if who.startswith(library) and not who.startswith(OURS)
        if race["precision"][who] == FLOAT32
    )


def _speeds(result: Result) -> dict[str, str]:
    peer_ms = fastest_peer_ms(result)
    ours_ms = total_ms(result, OURS)
    direct_ms = total_ms(result, NO_WINOGRAD) if NO_WINOGRAD in result["tuning"] else ours_ms
    stock = f"Speed over {STOCK_OPENVINO} ({precision_of(result, STOCK_OPENVINO)})"
    return {
        "Speed over the fastest float32 peer": f"{peer_ms / ours_ms:.2f}x",
        "The same with `--no-winograd`": f"{peer_ms / direct_ms:.2f}x",
        stock: f"{total_ms(result, STOCK_OPENVINO) / ours_ms:.2f}x",
        "Tuning, s": f"{result['tuning'][OURS]['wall_s']:.0f}",
    }


def _time_and_error(result: Result, who: str) -> str:
    if who not in result["races"][0]["ms"]:
        return ""
    ms = total_ms(result, who)
    error = max(race["error"][who] for race in result["races"])
    decimals = 2 if ms < 10 else 1
    return f"{ms:.{decimals}f} ({error_text(error)})"


def _tuning_row(result: Result) -> dict[str, str]:
    tuning = result["tuning"][OURS]
    further = result["tuning"].get(NO_WINOGRAD)
    peaks = [race["peak_gflops"] for race in result["races"]]
    return {
        "threads": str(result["threads"]),
        "": TITLES[result["name"]],
        "budget": tuning["budget"],
        "took, s": f"{tuning['wall_s']:.0f}",
        "trials": f"{tuning['trials']:,}",
        "peak memory, GB": f"{tuning['peak_bytes'] / 1e9:.1f}",
        "kernels that use Winograd": f"{tuning['winograd_kernels']} of {tuning['kernels']}",
        "further s for `--no-winograd`": f"{further['wall_s']:.0f}" if further else "",
        "FMA peak, GFLOPS": f"{median(median(peak[ALL_CORES]) for peak in peaks):.0f}",
        "fewest cores seen": f"{min(cores_seen(p[ALL_CORES], p[ONE_CORE]) for p in peaks):.2f}",
    }
