"""hoifast inside an existing FastAPI app: in a route of its own, and as the whole API under /images.

MODEL=mini uvicorn examples.fastapi_app:app
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel

from hoifast import DeadlineExceeded, InputError, Pipeline
from hoifast.server import create_app


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Pipeline]]:
    with Pipeline.load(os.environ.get("MODEL")) as pipeline:
        app.mount("/images", create_app(pipeline, api_key=os.environ.get("HOIFAST_API_KEY")))  # warms it up
        yield {"pipeline": pipeline}


app = FastAPI(lifespan=lifespan)


class Product(BaseModel):
    name: str


@app.post("/product-shot")
async def product_shot(product: Product, request: Request) -> Response:
    """It shares batches with /images, but not that app's key or limits: guard it as your other routes."""
    prompt = f"a photo of a person holding a {product.name}"
    try:
        result = await request.state.pipeline.agenerate(prompt, steps=25, rounds=1, timeout=60)
    except InputError as error:
        raise HTTPException(422, str(error)) from None
    except DeadlineExceeded:
        raise HTTPException(503, "too busy") from None
    if result.flagged:
        raise HTTPException(400, "the safety checker flagged the picture")
    return Response(await asyncio.to_thread(result.to_png), media_type="image/png")
