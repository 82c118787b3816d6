"""Measures halfbyte beside llama.cpp, torch, bitsandbytes and torchao, and writes the tables and
the plot of the docs. It needs Linux, GNU time and 16 GB of memory."""

import argparse
import importlib
import os
import re
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from harness import ROOT, WORK, output, print_table
from speed.setup import Setup

DOCS = ROOT / "docs"
PAGES = [DOCS / "performance.md", DOCS / "training-performance.md"]
# The tables, by the module that measures them.
PARTS = {
    "engines": ["engines"],
    "inference": ["machine", "speed", "depth", "start", "quantizing", "crowding"],
    "families": ["families"],
    "layers": ["encoding", "layers", "generation"],
    "cache": ["cache_memory", "cache_in_transformers"],
    "optimizers": ["avalanche", "layouts", "muon"],
    "scale": ["scale"],
}
# The tables that the plot draws on, and their peers.
PEERS = {
    "engines": "the best peer",
    "generation": "bitsandbytes",
    "avalanche": "fused AdamW",
    "muon": "f32 torch",
}
TOOLS = ["llama-bench", "llama-quantize", "llama-completion"]


def find_table(name: str) -> tuple[Path, re.Match[str]]:
    """A table stands in the docs after a comment with its name."""
    for page in PAGES:
        if match := re.search(rf"<!-- bench: {name} -->\n((?:\|.*\n)*)", page.read_text()):
            return page, match
    sys.exit(f"error: no page has the comment <!-- bench: {name} -->; add it")


def write_table(name: str, table: str) -> None:
    page, match = find_table(name)
    page.write_text(f"{match.string[: match.start(1)]}{table}\n{match.string[match.end(1) :]}")


def draw() -> None:
    bars = [
        (label.replace("`", ""), float(value), peer)
        for name, peer in PEERS.items()
        for label, value in re.findall(r"(?m)^\| (.*?) \|.*\*\*(.*)\*\*", find_table(name)[1][1])
    ]
    labels, values, peers = zip(*reversed(bars), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 0.9 + 0.3 * len(bars)), layout="constrained")
    notes = [f"{value:.1f}× {peer}" for value, peer in zip(values, peers, strict=True)]
    axes.bar_label(axes.barh(labels, values, color="#2a7ab0"), notes, padding=4)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlim=(0, 1.45 * max(values)), xlabel="halfbyte's speed over the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "plots" / "speed.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    homes = {name: module for module, names in PARTS.items() for name in names}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help=f"the folder of {', '.join(TOOLS)}")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's llama-bench")
    parser.add_argument("--tables", nargs="+", choices=homes, default=homes)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if missing := [name for name in TOOLS if not (options.tools / name).exists()]:
        parser.error(f"{options.tools} lacks {', '.join(missing)}; build llama.cpp for this CPU")
    if not shutil.which("time"):
        parser.error("GNU time is missing; install it")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    WORK.mkdir(parents=True, exist_ok=True)
    os.environ["VIRTUAL_ENV"] = sys.prefix
    output(Path(sys.executable).with_name("maturin"), "develop", "--release")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    ik = options.ik and options.ik.resolve()
    setup = Setup(options.tools.resolve(), options.threads, options.rounds, ik)
    for name in options.tables:
        # Imported only now, so that they get the build above.
        rows = getattr(importlib.import_module(f"speed.{homes[name]}"), name)(setup)
        write_table(name, print_table(next(rows), rows))
    draw()


if __name__ == "__main__":
    main()
