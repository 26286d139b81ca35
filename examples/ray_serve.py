"""The whole API as a Ray Serve deployment. Each replica has its own pipeline, and batches its own requests.

serve run examples.ray_serve:build replicas=4
serve run examples.ray_serve:build model=mini replicas=2 gpus=0
"""

import os

from fastapi import FastAPI
from ray import serve

from hoifast import Pipeline
from hoifast.server import create_app


# Ray sends a replica only 5 requests at a time unless told otherwise, which would never fill a batch.
@serve.deployment(max_ongoing_requests=32, max_queued_requests=128, graceful_shutdown_timeout_s=600)
@serve.ingress()
class Hoifast:
    def __init__(self, model: str | None, api_key: str | None) -> None:
        self.pipeline, self.api_key = Pipeline.load(model), api_key

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Ray sends no request before this has returned, and so before the warm-up is done."""
        return create_app(self.pipeline, api_key=self.api_key)

    def check_health(self) -> None:
        """Ray replaces a replica when this raises."""
        if self.pipeline.fault:
            raise RuntimeError(self.pipeline.fault)

    def __del__(self) -> None:
        self.pipeline.close()


def build(args: dict[str, str]) -> serve.Application:
    """The key is read here, because replicas on other machines do not have this process's environment."""
    return Hoifast.options(
        num_replicas=int(args.get("replicas", 2)), ray_actor_options={"num_gpus": float(args.get("gpus", 1))}
    ).bind(args.get("model"), os.environ.get("HOIFAST_API_KEY"))
