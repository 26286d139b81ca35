"""Records a plan's launches once, so that a step costs the host one call."""

import torch

from .runners import Outputs, Plan


class GraphRecorder:
    """Its graphs share one memory pool, which is safe because a runner copies outputs before the next run."""

    def __init__(self) -> None:
        self.pool: tuple[int, int] | None = None

    def __call__(self, plan: Plan) -> Plan:
        """Call it on the engine's own stream: the default stream cannot be captured."""
        plan()  # compiles, autotunes and allocates workspaces, none of which may happen during capture
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            outputs = plan()
        self.pool = graph.pool()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
