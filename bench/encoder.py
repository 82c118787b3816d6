"""NVFP4 encoding speed beside torchao, on a 4096 x 4096 bfloat16 matrix."""

import argparse
import os
import statistics
import timeit

import torch
from harness import print_table, records
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize


def torchao_rate() -> float:
    """Millions of weights a second."""
    weight = torch.randn(4096, 4096).bfloat16()
    times = timeit.repeat(
        lambda: nvfp4_quantize(weight, 16, weight.abs().max().float() / 2688), number=1, repeat=9
    )
    return float(weight.numel() / statistics.median(times) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    os.environ["HALFBYTE_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    ours = records("cargo", "bench", "--quiet", "-p", "halfbyte", "--bench", "kernels")
    peer = torchao_rate()
    rows = [["torchao", f"{peer:.0f}", "1"]]
    for run in ours:
        if run["what"].startswith("encode"):
            rows.append(
                [
                    f"{run['what']}, {run['kernels']}",
                    f"{run['rate']:.0f}",
                    f"{run['rate'] / peer:.1f}",
                ]
            )
    print_table(["Encoder", "M weights/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
