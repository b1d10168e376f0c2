"""Counts the machine instructions in a CUDA kernel's main loop, by NVIDIA's disassembler."""

import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import files

MMA = ("HMMA", "IMMA")
SHARED_LOADS = ("LDS", "LDSM")

_LABEL = re.compile(r"(\.L_\w+):")
_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(@!?U?P\w+\s+)?(?P<name>[A-Z0-9_]+)(?P<rest>.*);")
_NEVER = "@!PT"  # The assembler pads with instructions that never run.


def disassembled(cubin: bytes) -> str:
    program = next(f for f in files("nvidia-cuda-nvdisasm") or [] if f.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(program.locate()), "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main_loop(cubin: bytes) -> Counter[str]:
    """Returns the count of each instruction in the loop that has the most products."""
    names: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in disassembled(cubin).splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(names)
        elif (instruction := _INSTRUCTION.match(line)) and _NEVER not in line:
            names.append(instruction["name"])
            target = re.search(r"\.L_\w+", instruction["rest"])
            if instruction["name"] == "BRA" and target and target[0] in labels:
                loops.append(Counter(names[labels[target[0]] :]))
    return max(loops, key=lambda loop: count(loop, MMA))


def count(loop: Counter[str], names: tuple[str, ...]) -> int:
    return sum(loop[name] for name in names)
