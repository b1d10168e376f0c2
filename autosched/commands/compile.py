"""Carries out `autosched compile`, which is `autosched.compile_model` in Python."""

import os
import shlex
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autosched.compile.bundle.folder import LIBRARY
from autosched.compile.compilation import Compilation
from autosched.compile.model import compile_onnx
from autosched.compile.running_tune import wait_for_tunes
from autosched.db.connection import db_path
from autosched.devices.precision import Precision, Products
from autosched.devices.target import Target
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.report.tracking import track_compile
from autosched.system.spinning import TVM_SPIN
from autosched.workloads.given_shapes import Shapes, flag_values


@dataclass(frozen=True)
class CompileResult(Compilation):
    mlflow_run_id: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Returns what `compile --json` prints."""
        fields = asdict(self)
        del fields["how_to_run"]
        return fields | {
            "checked": self.checked,
            "generic_ms": self.generic_ms,
            "generic_share": self.generic_share,
        }


def compile_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    db: str | os.PathLike[str] | None = None,
    target: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    strict: bool = False,
    check: bool = True,
    inputs: str | os.PathLike[str] | None = None,
    bundle: str | os.PathLike[str] | None = None,
    wait: bool = False,
    include_predicted: bool = False,
    winograd: bool = True,
    tf32: bool = False,
    precision: str = "float32",
    progress: bool = False,
) -> CompileResult:
    """Compiles an ONNX model with the tuned kernels and checks it, as `autosched compile` does."""

    def say(message: str) -> None:
        if progress:
            print(message, file=sys.stderr)

    started = time.time()
    source = Path(model)
    folder = None if bundle is None else Path(bundle)
    usual = folder / LIBRARY if folder else Path(source.name).with_suffix(".so")
    library = Path(output or usual)
    path = db_path(db)
    shapes = shapes or {}
    # Left spinning, TVM's threads would slow the vendor library's turns in the timing.
    os.environ.update(TVM_SPIN)
    allowed = Precision(winograd=winograd, tf32=tf32, products=Products.named(precision))
    flags = MachineFlags(target=target, device=device, threads=threads, precision=allowed)
    resolved = resolve_target(flags, path, say)
    if wait:
        wait_for_tunes(path, resolved.machine, say)
    say(f"Compiling {source} for {resolved.machine}")
    result = compile_onnx(
        source,
        library,
        resolved,
        path,
        shapes,
        strict=strict,
        check=check,
        inputs=Path(inputs) if inputs else None,
        bundle=folder,
        predicted=include_predicted,
        tune_command=_tune_command(source, resolved, path, shapes),
    )
    parameters = {
        "input": source.name,
        "output": str(library),
        "db": str(path),
        "kept": result.kept,
    }
    run_id = track_compile(result, parameters, started) if result.times else None
    return CompileResult(**vars(result), mlflow_run_id=run_id)


def _tune_command(model: Path, target: Target, db: Path, shapes: Shapes) -> str:
    """Returns the command that tunes the kernels that this compile looks up."""
    words = ["autosched", "tune", str(model), *target.flags, "--db", str(db)]
    words += target.machine.precision.flags
    for value in flag_values(shapes):
        words += ["--shape", value]
    return shlex.join(words)
