"""`generate --rounds 1` with its default method, over HTTP and as a command that finds its cache filled."""

import json
import pickle
import subprocess
import sys
import time

from tests.benchmarks.interfaces import client_of, pictures_in
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import ON_GPU, new_prompts

pytestmark = TIMED
STEPS = 50 if ON_GPU else 10
JOB = f"generate, {STEPS} steps"


def test_http(benchmark, contenders):
    def run(steps=STEPS):
        return pictures_in(client.generate(prompt=new_prompts()[0], seed=0, rounds=1, steps=steps))

    pipeline = contenders.pipeline()
    with client_of(pipeline, "generate") as client:
        if ON_GPU or pipeline not in contenders.warmed:
            run(STEPS if ON_GPU else 1)
        (answer,) = measure(benchmark, JOB, "http", run, repeats=1)
    assert len(answer["rounds"]) == 2


def test_command(benchmark, contenders, workload, pytestconfig, tmp_path):
    def run(steps=STEPS):
        words = f"--seed 0 --rounds 1 --steps {steps} --dtype {workload.precision} --json".split()
        command = [sys.executable, "-m", "tests.benchmarks.command_line", "generate", *new_prompts(), *words]
        command += ["--model", workload.checkpoint, "-o", tmp_path]
        began = time.time()
        printed = subprocess.check_output(command, input=pickle.dumps(workload), cwd=pytestconfig.rootpath)
        return began, *map(json.loads, printed.splitlines())

    contenders.unload()
    run(1)  # fills the cache
    began, result, process = measure(benchmark, JOB, "cli", run, repeats=1)
    assert len(result["rounds"]) == 2
    first, second = process["steps"][:2]  # the first also makes the graph
    benchmark.extra_info["waits"] = {"before the first step": first - (second - first) - began}
    benchmark.extra_info["peak_bytes"] = {"command": process["peak"]}
    benchmark.extra_info["note"] = f"the command ran on {result['engine']}"
