"""Assembles a product whose reduction may be split among blocks, and joined by a second launch."""

from collections.abc import Callable

from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.templates.streams.code import joining_kernel
from autosched.spaces.program import OUTPUT, ChannelBlocks, Program, Stage
from autosched.workloads.contraction import contraction_of
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Matmul
from autosched.workloads.transposed import Transposed


def product_program(
    workload: Conv2d | Matmul | Transposed,
    parts: int,
    kernel_with: Callable[[Epilogue], CudaKernel],
) -> Program:
    """Returns one stage for a single part, and else a second one that applies the epilogue."""
    epilogue = Epilogue() if isinstance(workload, Transposed) else workload.epilogue
    factors = ("data", "weights")
    plain = dict.fromkeys(workload.operands, ChannelBlocks())
    if parts == 1:
        core = Stage("core", kernel_with(epilogue), factors + epilogue.operands, (OUTPUT,))
        return Program((core,), plain, ChannelBlocks(), {})
    kernel = kernel_with(Epilogue())
    joining = joining_kernel(contraction_of(workload), parts, epilogue)
    stages = (
        Stage("core", kernel, factors, ("parts",)),
        Stage("join", joining, ("parts", *epilogue.operands), (OUTPUT,)),
    )
    return Program(stages, plain, ChannelBlocks(), {"parts": kernel.output})
