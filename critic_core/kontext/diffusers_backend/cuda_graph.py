"""Replay a sparse pass as one CUDA graph. Launching its kernels one by one takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphRunner:
    """Captures the function of its first call, and replays it for later calls with inputs of the same shapes."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._output = torch.empty(0)

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        with torch.cuda.device(self._stream.device):
            if self._graph is None:
                return self._capture_graph(function, inputs)
            for buffer, tensor in zip(self._inputs, inputs, strict=True):
                buffer.copy_(tensor)
            self._graph.replay()
            return self._output.clone()

    def _capture_graph(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._stream.wait_stream(torch.cuda.current_stream())
        # This call computes the result, and lets cuBLAS and cuDNN initialize, which they cannot do during capture.
        with torch.cuda.stream(self._stream):
            output = function(*self._inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._output = function(*self._inputs)
        self._graph = graph
        torch.cuda.current_stream().wait_stream(self._stream)
        return output
