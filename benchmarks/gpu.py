"""Every backend that runs here, beside torch's own kernels: TFLOP/s for prefill, and GB/s for paged decode.

These are the benchmarks of `attn-registry report`, alone and without a time budget. Each result is checked before it is
timed. The exit status is 1 if a backend fails or none is measured. `--tiny` tries the script itself, also on a CPU.
"""

import argparse
import sys
from contextlib import closing
from dataclasses import asdict

from timing import default_device

from attn_registry._cli.report import speed
from attn_registry._report.benchmarks import BenchmarkRunner, jobs_for
from attn_registry._report.problems import decode, prefill, problems_for
from attn_registry._report.record import Measurement
from attn_registry._select.scope import registry_in_force
from attn_registry.testing._placement import placements

TINY = [*(prefill(1, 64, "float16", causal, heads=1) for causal in (False, True)), decode(1, 256, "float16")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not options.device.startswith("cuda") and not options.tiny:
        print("There is no GPU here, so benchmarks/gpu.py measures nothing.")
        return 0
    (platform,), placed = placements(registry_in_force(None)._catalog(), None, options.device, None)
    print(platform)
    results: list[Measurement] = []

    def show(result: Measurement) -> None:
        if not results or results[-1].problem != result.problem:
            print(f"\n{result.problem}")
        print(f"  {result.name:18} {speed(asdict(result))}", flush=True)
        results.append(result)

    jobs = jobs_for(TINY if options.tiny else problems_for(platform), platform.device, placed, options.rounds)
    with closing(BenchmarkRunner(jobs, timeout=3600, keep=show)) as runner:
        runner.work()
    if not any(each.status == "ok" and not each.peer for each in results):
        print("No backend was measured. `attn-registry list` says what is missing.")
        return 1
    return int(any(each.faulty for each in results))


if __name__ == "__main__":
    sys.exit(main())
