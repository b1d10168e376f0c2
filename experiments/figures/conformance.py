"""Makes the tables of ONNX's own operator cases."""

from experiments.raw import Result, Rows

_GROUPS = {"usual": "plain tensors, and all inputs but the first as weights", "counts": "all"}


def count_rows(result: Result) -> Rows:
    rows = []
    for key, label in _GROUPS.items():
        counts = result[key]
        total = sum(counts.values())
        rows.append(
            {
                "cases": label,
                "number": f"{total:,}",
                "right": f"{counts['right']:,} ({counts['right'] / total:.1%})",
                "refused by name": f"{counts['refused']:,}",
                "wrong": f"{counts['wrong']:,}",
                "crashed": f"{counts['crashed']:,}",
            }
        )
    return rows


def operator_rows(results: list[Result]) -> Rows:
    (result,) = results
    groups: dict[str, list[str]] = {"all": [], "some": [], "none": []}
    for operator, counts in result["operators"].items():
        right, cases = counts["right"], counts["cases"]
        if right in (0, cases):
            groups["all" if right else "none"].append(operator)
        else:
            groups["some"].append(f"{operator} ({right} of {cases})")
    return [
        {"cases that are right": share, "operators": ", ".join(names)}
        for share, names in groups.items()
        if names
    ]
