# `hoifast serve` in a container: see docs/deployment.md. PyPI's torch brings its own CUDA libraries.
FROM python:3.12-slim

# Triton compiles its launchers with a C compiler, on first use.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=serve
RUN --mount=target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install "/source[${EXTRAS}]"

RUN useradd --create-home --uid 1000 hoifast && install --directory --owner hoifast /models /cache
USER 1000
ENV HOIFAST_HOST=0.0.0.0 \
    HOIFAST_PORT=8000 \
    HOIFAST_LOG_FORMAT=json \
    HOIFAST_MODELS=/models \
    HOIFAST_CACHE=/cache/hoifast \
    TRITON_CACHE_DIR=/cache/triton

EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import os, urllib.request as r; r.urlopen(f\"http://127.0.0.1:{os.environ['HOIFAST_PORT']}/health\")"]
ENTRYPOINT ["hoifast"]
CMD ["serve"]
