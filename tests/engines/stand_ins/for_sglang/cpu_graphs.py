"""Runs SGLang's real CUDA graph runner on a CPU, if CPU_GRAPH_LOG names a file. Each replay adds a line to it.

Only the graph itself is replaced. A replay calls what was captured, with the runner's fixed inputs and the attention
backend's state as they were at the capture.
"""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock


def register():
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.model_executor.model_runner import ModelRunner

    original = ModelRunner.init_cuda_graphs

    def init_cuda_graphs(self, *arguments, **options):
        original(self, *arguments, **options)
        if "CPU_GRAPH_LOG" in os.environ:
            ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
            self.decode_cuda_graph_runner = graph_runner(self)

    ModelRunner.init_cuda_graphs = init_cuda_graphs


def graph_runner(model_runner):
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as module
    from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend

    class Graphs(BaseGraphBackend):
        supports_shared_read_events = False
        capture_session = replay_session = cleanup = staticmethod(lambda *_: contextlib.nullcontext())

        def __init__(self, runner):
            self.captured = {}

        def capture_one(self, shape_key, forward_fn, **_):
            forward_fn()
            self.captured[shape_key] = forward_fn, dict(vars(model_runner.attn_backend))

        def can_run(self, forward_batch, shape_key):
            return shape_key in self.captured

        def replay(self, shape_key, static_forward_batch, **_):
            forward_fn, state = self.captured[shape_key]
            with open(os.environ["CPU_GRAPH_LOG"], "a") as log:
                print(static_forward_batch.forward_mode.name, static_forward_batch.batch_size, file=log)
            with mock.patch.dict(vars(model_runner.attn_backend), state):
                return forward_fn()

    with mock.patch.multiple(
        module,
        resolve_decode_backend=Graphs,
        get_batch_sizes_to_capture=lambda *_, **__: ([2, 4], []),
        get_or_create_global_graph_capture_stream=lambda: None,
        graph_capture=lambda stream: contextlib.nullcontext(SimpleNamespace(stream=stream)),
    ):
        return module.DecodeCudaGraphRunner(model_runner)
