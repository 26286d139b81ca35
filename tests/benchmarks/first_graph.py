"""A new process that makes the U-Net's graph for a guidance pair. Arguments: a model, an engine, a precision.

It prints a line when the model is loaded, and its peak resident bytes when the graph has run.
"""

import sys

from hoifast import Pipeline
from hoifast_engines.probes import probes
from tests.benchmarks.interfaces import peak_resident_bytes

if __name__ == "__main__":
    model, engine, dtype = sys.argv[1:]
    engine = Pipeline.load(model, engine=engine, dtype=dtype, safety_checker=False).models.primary.engine
    print("loaded", flush=True)
    with engine.exclusive():
        engine.unet(*probes(engine)["unet"])
    print(peak_resident_bytes(), flush=True)
