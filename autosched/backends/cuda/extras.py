"""Names the extra that serves a GPU, for the messages that give a fix."""

CUDA_13 = 13000  # The driver spells version 13.0 like this.
OLDEST_IN_CUDA_13 = 75  # A compute capability.

EITHER_EXTRA = (
    "run pip install 'autosched[gpu]', or 'autosched[gpu-cu12]' for a V100 or a driver before 580"
)


def needs_cuda_12(capability: int, driver_version: int = CUDA_13) -> bool:
    return capability < OLDEST_IN_CUDA_13 or driver_version < CUDA_13


def install_command(capability: int, driver_version: int = CUDA_13) -> str:
    """Returns the command that installs the right extra. The two cannot share an environment."""
    if needs_cuda_12(capability, driver_version):
        return "pip install 'autosched[gpu-cu12]' in an environment without the `gpu` extra"
    return "pip install 'autosched[gpu]'"


def timer_packages(capability: int) -> list[str]:
    """Returns what a batch's timer needs on a machine that has no autosched."""
    if needs_cuda_12(capability):
        return ["numpy", "nvidia-ml-py", "cuda-bindings<13", "torch<2.11"]
    return ["numpy", "nvidia-ml-py", "cuda-bindings", "torch"]
