"""Tune one convolution with TVM's MetaSchedule, as the baseline for `versus_metaschedule`."""

import json
import os
import sys
import time
from pathlib import Path

TRIALS = 256

# Input channels, image size, output channels, kernel size, stride, padding; all at batch 1.
KERNELS = {
    "3x3-64-at-56": (64, 56, 64, 3, 1, 1),
    "1x1-1024-to-256-at-14": (1024, 14, 256, 1, 1, 0),
    "3x3-512-at-7": (512, 7, 512, 3, 1, 1),
    "7x7-stem": (3, 224, 64, 7, 2, 3),
}


def tune(name: str, threads: int, folder: Path) -> None:
    """Leave the best kernel in `best.so`, and its wall time and argument shapes in `run.json`."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm
    from tvm import te, topi
    from tvm.s_tir import meta_schedule as ms
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    channels, size, filters, kernel, stride, padding = KERNELS[name]
    data = te.placeholder((1, channels, size, size), name="data")
    weights = te.placeholder((filters, channels, kernel, kernel), name="weights")
    output = topi.nn.conv2d_nchw(data, weights, stride, padding, 1)
    # A layout-free buffer is one that MetaSchedule may pack ahead of time, untimed.
    function = te.create_prim_func([data, weights, output]).with_attr("layout_free_buffers", [1])
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": threads})

    start = time.perf_counter()
    database = ms.tir_integration.tune_tir(
        function,
        target,
        str(folder),
        TRIALS,
        # Each builder process spends about 22 s importing, close to the default limit of 30 s.
        builder=ms.builder.LocalBuilder(max_workers=2, timeout_sec=120),
        num_tuning_cores=2,
        seed=0,
    )
    wall_s = time.perf_counter() - start

    schedule = ms.tir_integration.compile_tir(database, function, target)
    packed = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(schedule.mod)
    tvm.tirx.build(packed, target).export_library(str(folder / "best.so"))
    arguments = ms.arg_info.ArgInfo.from_prim_func(packed["main"])
    shapes = [[int(extent) for extent in argument.shape] for argument in arguments]
    (folder / "run.json").write_text(json.dumps({"wall_s": wall_s, "shapes": shapes}))


if __name__ == "__main__":
    tune(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
