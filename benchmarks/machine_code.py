"""Compiles the CUDA kernels, and prints what their machine code shows. It needs nvcc and nvdisasm, but no GPU."""

import argparse
import collections
import dataclasses
import linecache
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

CSRC = Path(__file__).resolve().parent.parent / "csrc"
SOURCES = ("forward.cu", "visit.cu", "crowds.cu", "sorted/build_list.cu", "sorted/sum_pixels.cu")

# An instruction belongs to a step if it was inlined from a line of the source that has one of these.
LOCATES_WINDOW = ("windows.At<",)
LOCATES_SAMPLE = ("::Of(windows, window,",)
IS_RARE = ("AnySpan<Real>(", "ReadAny(own_mask", "part >= windows.part_count")
LOADS_CORNER = ("probe.template Load<", "probe.AddValue(")
LOADS_SORTED_COTANGENT = ("loaded[i] = L::Raw::LoadReadOnly(",)


@dataclasses.dataclass
class Instruction:
    text: str
    sources: list[str]
    labels: list[str]  # By which a branch may name it.

    def is_from(self, marks: tuple[str, ...]) -> bool:
        return any(mark in source for source in self.sources for mark in marks)


@dataclasses.dataclass
class Kernel:
    name: str
    registers: int
    spilt_bytes: int
    instructions: list[Instruction]

    def count(self, marks: tuple[str, ...], without: tuple[str, ...] = ()) -> int:
        return sum(each.is_from(marks) and not each.is_from(without) for each in self.instructions)

    def corners_in_flight(self) -> int:
        """The most loads of corners that are issued before an instruction reads the result of one."""
        most, pending = 0, list[set[int]]()
        for each in self.instructions:
            registers = [int(number) for number in re.findall(r"\bR(\d+)", each.text)]
            if any(loaded.intersection(registers[1:]) for loaded in pending):
                pending = []
            if "LDG" in each.text and each.is_from(LOADS_CORNER):
                words = 4 if ".128" in each.text else 2 if ".64" in each.text.split(",")[0] else 1
                pending.append(set(range(registers[0], registers[0] + words)))
                most = max(most, len(pending))
        return most

    def loops(self) -> Iterator[list[Instruction]]:
        """The body of each loop that has no other inside it."""
        starts: dict[str, int] = {}
        for end, each in enumerate(self.instructions):
            starts |= dict.fromkeys(each.labels, end)
            if (branch := re.search(r"BRA.*\((\S+)\)", each.text)) and branch[1] in starts:
                yield self.instructions[starts[branch[1]] : end + 1]
                starts = {}

    def four_sorted_samples(self) -> list[int]:
        """The instructions in each loop that adds four samples of the sorted list."""

        def samples(loop: list[Instruction]) -> int:
            return sum(
                "LDG" in each.text and ".CONSTANT" in each.text and each.is_from(LOADS_SORTED_COTANGENT)
                for each in loop
            )

        return [len(loop) for loop in self.loops() if samples(loop) == 4]


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise SystemExit(done.stdout)
    return done.stdout


def disassemble(cubin: Path) -> dict[str, list[Instruction]]:
    """By the function's mangled name. What a kernel calls is listed under a name of its own."""
    functions: dict[str, list[Instruction]] = collections.defaultdict(list)
    name, sources, labels, after_instruction = "", list[str](), list[str](), False
    for line in run("nvdisasm", "--print-code", "--print-line-info-inline", cubin).splitlines():
        if label := re.fullmatch(r"([_$]\S+):", line):
            name = label[1]
        elif label := re.fullmatch(r"(\.L\S+):", line):
            labels.append(label[1])
        elif place := re.search(r'//## File "(.+?)", line (\d+)', line):
            sources = [*([] if after_instruction else sources), linecache.getline(place[1], int(place[2]))]
            after_instruction = False
        elif instruction := re.search(r"/\*[0-9a-f]+\*/\s+(.*);", line):
            functions[name].append(Instruction(instruction[1], sources, labels))
            labels, after_instruction = [], True
    return functions


def kernels(source: str, architecture: str) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernels.cubin"
        flags = ["-std=c++17", f"-I{CSRC}", f"-arch={architecture}", "-cubin", "-lineinfo", "--resource-usage"]
        log = run("nvcc", *flags, CSRC / "cuda" / source, "-o", cubin)
        functions = disassemble(cubin)
    for report in log.split("Compiling entry function '")[1:]:
        mangled = report.split("'")[0]
        spilt = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
        (registers,) = re.findall(r"Used (\d+) registers", report)
        name = re.sub(r"void |\(anonymous namespace\)::|\w+::", "", run("c++filt", mangled)).split("(")[0]
        yield Kernel(name, int(registers), spilt, functions[mangled])


def serves(kernel: Kernel, ranks: list[int]) -> bool:
    """A kernel with no rank among its template arguments serves every rank."""
    return all(int(rank) in ranks for rank in re.findall(r"[< ](\d)(?:, \w+)?>$", kernel.name))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machine_code", description=__doc__)
    parser.add_argument("--architectures", nargs="+", type=str.lower, default=["sm_80", "sm_90"])
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--ranks", nargs="+", type=int, choices=(1, 2, 3), default=[2])
    args = parser.parse_args()

    header = ["Card", "Kernel", "Registers", "Bytes spilt", "Window", "Sample", "Rare calls' set-up"]
    header += ["Corners in flight", "Four sorted samples"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for architecture in args.architectures:
        for source in args.sources:
            for kernel in sorted(kernels(source, architecture), key=lambda kernel: kernel.name):
                if not serves(kernel, args.ranks):
                    continue
                sample = kernel.count(LOCATES_SAMPLE, without=IS_RARE)
                counts = kernel.count(LOCATES_WINDOW), sample, kernel.count(LOCATES_SAMPLE) - sample
                cells = [
                    kernel.registers,
                    kernel.spilt_bytes,
                    *(n or "" for n in (*counts, kernel.corners_in_flight())),
                    ", ".join(map(str, kernel.four_sorted_samples())),
                ]
                print(f"| {architecture} | `{kernel.name}` | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
