"""`hoifast` in a new process, with the benchmarks' detectors. Its stdin holds a pickled `Workload`.

Its last line of output is JSON: the time of day after each step, and the peak resident bytes.
"""

import gc
import json
import pickle
import sys
import time


def main():
    gc.disable()  # as the command does before these imports
    from hoifast import Pipeline, cli
    from hoifast.runtime import executor
    from tests.benchmarks.detectors import counted, hand_over
    from tests.benchmarks.interfaces import peak_resident_bytes

    detectors, steps = counted(pickle.load(sys.stdin.buffer)), []
    load, advance = Pipeline.load, executor.advance

    def with_detectors(*model, **options):
        pipeline = load(*model, **options | detectors)
        hand_over(pipeline, detectors["detector"])
        return pipeline

    def timed(*arguments):
        advance(*arguments)
        steps.append(time.time())

    Pipeline.load, executor.advance = with_detectors, timed
    cli.main(sys.argv[1:], standalone_mode=False)
    print(json.dumps({"steps": steps, "peak": peak_resident_bytes()}))


if __name__ == "__main__":
    main()
