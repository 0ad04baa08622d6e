"""Counts the instructions in the hot loops of compiled CUDA kernels. It needs no GPU.

    make -f engine_c/cuda/Makefile library ARCHS=86 OUT=build/cuda
    python benchmarks/hot_loops.py build/cuda/liblucebox_cuda.so --arch 86

A loop runs from its only entrance to the last branch back there. A kernel's hot loops are the
innermost that have an mma, or else the one with the most float arithmetic. Both sides of a branch
within a loop are counted. Bytes are those that a warp asks of global memory in one turn.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from lucebox.engine import WeightType

MAIN_KERNELS = r"gem[vm]\w*<Q[46]_K\b|attend|delta"
WARP = 32
DEFAULT_LOAD_BITS = 32
INSTRUCTION_BYTES = 16
MMAS = ("IMMA", "HMMA")
FLOAT_ARITHMETIC = ("FFMA", "FMUL", "FADD")
GLOBAL_LOADS = ("LDG", "LDGSTS")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);")


class Instruction(NamedTuple):
    address: int
    name: str
    modifiers: list[str]
    operands: str
    is_predicated: bool

    @property
    def target(self) -> int | None:
        found = re.search(r"0x[0-9a-f]+\s*$", self.operands)
        return int(found[0], 16) if self.name == "BRA" and found else None

    @property
    def may_fall_through(self) -> bool:
        """A branch has its further conditions as operands before its target."""
        has_condition = self.is_predicated or "," in self.operands
        return has_condition or self.name not in ("BRA", "EXIT", "RET")


class Loop(NamedTuple):
    instructions: list[Instruction]

    def count_of(self, names: tuple[str, ...]) -> int:
        return sum(instruction.name in names for instruction in self.instructions)

    def encloses(self, other: "Loop") -> bool:
        """Loops that start at one address are one loop, with several ways back."""
        own = self.instructions
        inner = other.instructions
        return own[0].address < inner[0].address and inner[-1].address <= own[-1].address

    @property
    def loaded_bytes(self) -> int:
        loads = [each for each in self.instructions if each.name in GLOBAL_LOADS]
        return sum(WARP * _load_bits(load) // 8 for load in loads)


def _load_bits(load: Instruction) -> int:
    for modifier in load.modifiers:
        if size := re.fullmatch(r"[US]?(\d+)", modifier):
            return int(size[1])
    return DEFAULT_LOAD_BITS


def hot_loops(disassembly: str) -> list[Loop]:
    """Takes one kernel's disassembly, and returns its hot loops in their order there."""
    instructions = []
    for address, predicate, opcode, operands in INSTRUCTION.findall(disassembly):
        name, *modifiers = opcode.split(".")
        instruction = Instruction(int(address, 16), name, modifiers, operands, bool(predicate))
        instructions.append(instruction)

    loops = _loops(instructions)
    if with_mma := _innermost([loop for loop in loops if loop.count_of(MMAS)]):
        return with_mma
    with_floats = _innermost([loop for loop in loops if loop.count_of(FLOAT_ARITHMETIC)])
    return sorted(with_floats, key=lambda loop: loop.count_of(FLOAT_ARITHMETIC))[-1:]


def _loops(instructions: list[Instruction]) -> list[Loop]:
    """Rare paths lie at a kernel's end and branch back too, but they go around their targets."""
    successors = {}
    for each in instructions:
        next_address = each.address + INSTRUCTION_BYTES if each.may_fall_through else None
        successors[each.address] = {next_address, each.target}

    ends = {}  # by start
    for branch in instructions:
        start = branch.target
        if start is None or start >= branch.address:
            continue
        if branch.address not in _reached_without(start, successors):
            ends[start] = branch.address
    return [
        Loop([each for each in instructions if start <= each.address <= end])
        for start, end in sorted(ends.items())
    ]


def _reached_without(avoided: int, successors: dict[int, set[int | None]]) -> set[int]:
    reached = set()
    waiting: list[int | None] = [0]
    while waiting:
        address = waiting.pop()
        if address in successors and address != avoided and address not in reached:
            reached.add(address)
            waiting += successors[address]
    return reached


def _innermost(loops: list[Loop]) -> list[Loop]:
    return [loop for loop in loops if not any(loop.encloses(other) for other in loops)]


def readable_name(demangled: str) -> str:
    """Leaves out the parameters, and names the weight type that is a matmul's first argument."""
    name = demangled.replace("(anonymous namespace)::", "").removeprefix("void ")
    name = re.sub(r"\([^()]*\)$", "", name)
    types = {weight_type.code: weight_type.name for weight_type in WeightType}
    return re.sub(r"^(gem[vm]\w*<)(\d+)", lambda found: found[1] + types[int(found[2])], name)


def _output_of(*argv: str | Path, stdin: str = "") -> str:
    # cuobjdump looks on the PATH for nvdisasm, which lies beside it.
    path = os.pathsep.join([str(Path(argv[0]).parent), os.getenv("PATH", os.defpath)])
    environment = os.environ | {"PATH": path}
    result = subprocess.run(argv, input=stdin, capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(f"{argv[0]} failed: {result.stderr.strip()}")
    return result.stdout


def rows_for(file: Path, arch: int, kernels: str, cuobjdump: str, cxxfilt: str) -> list[str]:
    """Returns a row of the table for each hot loop of the kernels whose names match."""
    dump = cuobjdump, "-arch", f"sm_{arch}"
    usage = _output_of(*dump, "-res-usage", file)
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", usage))
    demangled = _output_of(cxxfilt, stdin="\n".join(registers)).splitlines()
    names = dict(zip(registers, map(readable_name, demangled), strict=True))
    wanted = [symbol for symbol, name in names.items() if re.search(kernels, name)]
    if not wanted:
        return []

    rows = []
    listing = _output_of(*dump, "-sass", "-fun", ",".join(wanted), file)
    for function in listing.split("Function : ")[1:]:
        symbol = function.split(maxsplit=1)[0]
        for loop in hot_loops(function):
            size = len(loop.instructions)
            mmas = loop.count_of(MMAS)
            per_mma = f"{size / mmas:.1f}" if mmas else ""
            cells = f"`{names[symbol]}`", registers[symbol], size, mmas, per_mma, loop.loaded_bytes
            rows.append(f"| {' | '.join(map(str, cells))} |")
    return sorted(rows, key=lambda row: row.split("`")[1])


def _program(name: str, advice: str) -> str:
    return shutil.which(name) or sys.exit(f"there is no {name}: {advice}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="libraries, objects or cubins")
    parser.add_argument("--arch", type=int, default=86, help="a compute capability, such as 86")
    parser.add_argument("--kernels", default=MAIN_KERNELS, help="a pattern for their names")
    parser.add_argument("--cuobjdump", default="cuobjdump", help="by default, the one on the PATH")
    args = parser.parse_args()
    cuobjdump = _program(args.cuobjdump, "install a CUDA toolkit, or name it with --cuobjdump")
    cxxfilt = _program("c++filt", "install binutils")

    rows = []
    for file in args.files:
        rows += rows_for(file, args.arch, args.kernels, cuobjdump, cxxfilt)
    if not rows:
        sys.exit(f"no kernel for sm_{args.arch} matches '{args.kernels}' and has a loop")
    print("| Kernel | Registers | Instructions | `mma` | For each `mma` | Bytes loaded |")
    print("|---|---|---|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
