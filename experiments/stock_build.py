"""Builds one of `operators` from a MetaSchedule database, with autosched out of reach.

Usage: stock_build NAME DATABASE THREADS LIBRARY.so
"""

import sys

import tvm
from tvm.s_tir import meta_schedule

from experiments.operators import prim_func


def main() -> None:
    assert "autosched" not in sys.modules
    sys.modules["autosched"] = None  # type: ignore[assignment]
    name, folder, threads, library = sys.argv[1:]
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": int(threads)})
    database = meta_schedule.database.JSONDatabase(work_dir=folder)
    schedule = meta_schedule.tir_integration.compile_tir(database, prim_func(name), target)
    if schedule is None:
        sys.exit(f"{folder} has no record of {name}")
    tvm.tirx.build(schedule.mod, target).export_library(library)


if __name__ == "__main__":
    main()
