"""Declares the commands that start and end a tune: `tune` and `stop`."""

import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from autosched.cli.options import (
    Cluster,
    Db,
    Debug,
    Input,
    Json,
    NNFusion,
    NoWinograd,
    PrecisionName,
    Prior,
    Seed,
    Shape,
    Target,
    Tf32,
    Threads,
    TlsCaFile,
    TlsCert,
    TlsKey,
    TransferFrom,
    machine_flags,
    parse_shapes,
    print_json,
    say,
)

if TYPE_CHECKING:
    from autosched.commands.tune_request import TuneRequest


def tune(
    source: Input,
    trials: Annotated[
        int, typer.Option(help="The most measurements for each kernel, earlier runs included.")
    ] = 1000,
    time_budget: Annotated[
        str | None, typer.Option(help="A limit on the whole run, as in 90s or 10m.", metavar="TIME")
    ] = None,
    no_early_stop: Annotated[
        bool, typer.Option("--no-early-stop", help="Go on after a kernel has converged.")
    ] = False,
    target: Target = "cpu",
    threads: Threads = None,
    sampler: Annotated[
        str, typer.Option(help="How schedules are proposed.", metavar="costmodel|tpe|random")
    ] = "costmodel",
    prior: Prior = "auto",
    transfer_from: TransferFrom = "auto",
    seed: Seed = 0,
    shape: Shape = None,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
    precision: PrecisionName = "float32",
    nnfusion: NNFusion = False,
    cache: Annotated[
        str,
        typer.Option(
            help="Where weights are when timed. auto: as in the model.", metavar="auto|warm|cold"
        ),
    ] = "auto",
    retime: Annotated[
        bool, typer.Option("--retime", help="Time the winners again, in place of a search.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Tune in the background.")] = False,
    cluster: Cluster = None,
    device: Annotated[
        str | None, typer.Option(help="Which of the cluster's devices.", metavar="NAME")
    ] = None,
    tls_ca_file: TlsCaFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Tune the kernels of a list or a model. The same command resumes."""
    began = time.monotonic()  # The imports count towards the time budget.
    from autosched.cluster.link import Address
    from autosched.commands.tune_request import TuneRequest
    from autosched.db.connection import db_path
    from autosched.search.settings import Settings, parse_duration

    budget_s = None if time_budget is None else parse_duration(time_budget)
    request = TuneRequest(
        source=source,
        shapes=parse_shapes(shape),
        db=db_path(db),
        settings=Settings(
            trials=trials,
            time_budget_s=budget_s,
            early_stop=not no_early_stop,
            sampler=sampler,
            seed=seed,
            nnfusion=nnfusion,
            retime=retime,
        ),
        flags=machine_flags(
            target=target,
            device=device or None,
            threads=threads,
            no_winograd=no_winograd,
            tf32=tf32,
            precision=precision,
        ),
        prior=prior,
        transfer_from=transfer_from,
        cache=cache,
        cluster=Address(cluster, tls_ca_file, tls_cert, tls_key) if cluster else None,
    )
    if detach:
        _in_background(request, as_json)
    else:
        _in_foreground(request, as_json, began)


def _in_foreground(request: "TuneRequest", as_json: bool, began: float) -> None:
    from autosched.commands.tune_run import run_request
    from autosched.measure.records import Status
    from autosched.report.tables import plain_console, print_results
    from autosched.report.totals import totals

    result = run_request(request, progress=True, began=began)
    if as_json:
        print_json(asdict(result) | {"totals": totals(result.kernels)})
    else:
        print_results(result.kernels, plain_console(), nnfusion=request.settings.nnfusion)
    logged = " `autosched ui` shows the run." if result.mlflow_run_id else ""
    say(f"{result.new_trials} new trials in {result.search_s:.0f} s.{logged}")
    if any(kernel.status is Status.FAILED for kernel in result.kernels):
        raise typer.Exit(1)


def _in_background(request: "TuneRequest", as_json: bool) -> None:
    from autosched.commands.jobs import detach
    from autosched.report.status import job_fields, status_text

    found = detach(request, [word for word in sys.argv[1:] if word != "--detach"], say)
    if as_json:
        print_json(
            {
                "kernels": [asdict(k) for k in found.kernels],
                "jobs": [job_fields(found.job)],
                "started": found.is_new,
            }
        )
    else:
        print(status_text(found.kernels, [found.job]))
    if found.is_new:
        say("Started a job. `autosched status --watch` follows it, and `autosched stop` ends it.")
    elif found.job.alive:
        say("A job is already tuning these kernels, so no second one was started.")
    else:
        say("This job has finished. To tune on, raise --trials or --time-budget.")


def stop(db: Db = None, as_json: Json = False, debug: Debug = False) -> None:
    """End the DB's background jobs. Finished trials are kept, and the same command resumes."""
    from autosched.commands.jobs import stop_jobs
    from autosched.db.connection import db_path

    stopped = [job.pid for job in stop_jobs(db_path(db))]
    if as_json:
        print_json({"stopped": stopped})
    elif stopped:
        print(
            f"Stopped the job with process id {' and '.join(map(str, stopped))}. "
            "The same command resumes it."
        )
    else:
        print("No background job is running on this machine.")
