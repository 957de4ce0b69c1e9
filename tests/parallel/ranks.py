"""Real processes in a gloo group on loopback, which stay up and run the functions that they are sent."""

import multiprocessing
import os
import pickle
import sys
import traceback
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist


def serve(rank, size, store, seconds, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), size, rank)
    serve.impatient = dist.new_group(timeout=timedelta(seconds=seconds))
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            pipe.send((True, function(*arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size, folder, seconds=5):
        context = multiprocessing.get_context("spawn")
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(
                context.Process(target=serve, args=(rank, size, folder / "store", seconds, theirs), daemon=True)
            )
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments):
        """Each rank's result, or None for one that died."""
        for pipe in self.pipes:
            pipe.send_bytes(cloudpickle.dumps((function, arguments)))
        answers = []
        for pipe in self.pipes:
            assert pipe.poll(240), "a rank hangs"
            try:
                answers.append(pipe.recv())
            except EOFError:
                answers.append((True, None))
        assert all(fine for fine, _ in answers), "\n".join(text for fine, text in answers if not fine)
        return [value for _, value in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
