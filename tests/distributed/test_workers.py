import ipaddress
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from itertools import count

import psutil
import pytest

from hoifast import HoifastError, InputError
from hoifast.distributed import PENDING_CHUNKS
from hoifast.distributed.workers import parallel_map
from tests.support.ray import local_cluster  # noqa: F401

on_ray = pytest.mark.usefixtures("local_cluster")


def test_two_chunks_share_one_worker_and_come_back_in_order():
    made, second_is_done = [], threading.Event()

    def work(chunk):
        if chunk == 0:
            assert second_is_done.wait(10)
        second_is_done.set()
        return -chunk

    assert list(parallel_map(lambda: made.append(1) or work, range(9))) == [-chunk for chunk in range(9)]
    assert made == [1]


def test_chunks_are_read_only_a_few_ahead():
    chunks = count()
    with closing(parallel_map(lambda: str, chunks)) as results:
        assert [next(results) for _ in range(3)] == ["0", "1", "2"]
    assert next(chunks) == 2 + PENDING_CHUNKS


def test_stopping_early_closes_the_worker_so_that_its_calls_return():
    class Worker:
        closed = threading.Event()
        close = closed.set

        def __call__(self, chunk):
            outcomes.append(chunk == 0 or self.closed.wait(10))

    outcomes = []
    with closing(parallel_map(Worker, count())) as results:
        next(results)
    assert Worker.closed.is_set()
    assert all(outcomes)


def test_a_failure_comes_after_the_results_before_it():
    results = parallel_map(lambda: lambda chunk: 1 / chunk, [1, 2, 0, 4])
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("ray", [None, "local"])
def test_with_nothing_to_do_no_worker_is_made(ray):
    assert list(parallel_map(pytest.fail, [], ray=ray)) == []


def test_ray_is_needed_only_when_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert list(parallel_map(lambda: str, [1])) == ["1"]
    with pytest.raises(HoifastError, match=r"hoifast\[ray\]"):
        parallel_map(lambda: str, [1], ray="local")
    with pytest.raises(InputError, match="add `ray`"):
        parallel_map(lambda: str, [1], workers=2)


def test_an_address_where_nothing_listens_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", pytest.fail)
    with socket.socket() as silent, pytest.raises(InputError, match=r"no Ray cluster at .*refused"):
        silent.bind(("127.0.0.1", 0))
        list(parallel_map(lambda: str, [1], ray=f"127.0.0.1:{silent.getsockname()[1]}"))


def test_a_cluster_of_another_version_is_refused_in_one_line(monkeypatch):
    from ray._private.utils import check_version_info

    theirs = {"ray_version": "2.9.0", "python_version": "3.9.1"}
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: check_version_info(theirs, "node"))
    with pytest.raises(HoifastError, match=r"^cannot join .* Ray: 2\.9\.0 Python: 3\.9\.1 .*$"):
        list(parallel_map(lambda: str, [1], ray="auto"))


@pytest.mark.parametrize("release", ["2.60.1", "2.610.0", "3.0.0"])
def test_an_untested_ray_is_not_started(monkeypatch, release):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", pytest.fail)
    monkeypatch.setattr("ray.__version__", release)
    with pytest.raises(HoifastError, match=r"cannot keep Ray .* pip install"):
        list(parallel_map(lambda: str, [1], ray="local"))


HEAD, GPUS = {"CPU": 2}, {"CPU": 30, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        ([HEAD, GPUS, {"CPU": 8, "GPU": 2}], None, (6, 4, 1)),
        ([GPUS], 2, (2, 7, 1)),
        ([GPUS], 12, (12, 2, 0.33)),
        ([{}, {"CPU": 16}, {"CPU": 8}], None, (2, 8, 0)),
        ([HEAD], 3, (3, 0.66, 0)),
    ],
)
def test_every_worker_fits_on_the_cluster(nodes, workers, expected):
    from hoifast.distributed.cluster import shares

    number, share = shares(nodes, workers)
    assert (number, share["num_cpus"], share["num_gpus"]) == expected


def once(marker):
    """A function that is true the first time that any process calls it."""

    def first():
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    return first


def remote(work, chunks, workers=2):
    return list(parallel_map(lambda: work, chunks, ray="local", workers=workers))


@on_ray
def test_a_killed_ray_worker_is_restarted_and_nothing_is_lost(tmp_path):
    first = once(tmp_path / "killed")

    def work(chunk):
        if chunk == 2 and first():
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk, os.getpid()

    chunks, pids = zip(*remote(work, range(20)), strict=True)
    assert chunks == tuple(range(20))
    assert (tmp_path / "killed").exists()
    assert len(set(pids) - {os.getpid()}) >= 2


@on_ray
def test_an_idle_ray_worker_takes_over_from_one_that_never_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("hoifast.distributed.cluster.TAKE_OVER_AFTER", 0.2)
    first = once(tmp_path / "stuck")

    def make():
        if first():
            threading.Event().wait()
        return str

    assert list(parallel_map(make, range(20), ray="local", workers=2)) == list(map(str, range(20)))


@on_ray
def test_a_ray_workers_refusal_is_the_callers():
    def make():
        raise InputError("no such model")

    with pytest.raises(InputError, match=r"^no such model$"):
        list(parallel_map(make, [1], ray="local", workers=1))


@on_ray
def test_a_module_that_the_workers_lack_is_named():
    class Make:
        def __reduce__(self):
            return __import__, ("only_on_the_driver",)

    with pytest.raises(HoifastError, match=r"cannot start \(.*'only_on_the_driver'\): install"):
        list(parallel_map(Make(), [1], ray="local", workers=1))


@on_ray
def test_work_that_always_kills_its_worker_ends_the_run(monkeypatch):
    monkeypatch.setattr("hoifast.distributed.cluster.RETRIES", 1)
    with pytest.raises(HoifastError, match="died 2 times") as caught:
        remote(lambda _: os.kill(os.getpid(), signal.SIGKILL), [1], workers=1)
    assert "\n" not in str(caught.value)


@on_ray
def test_the_local_ray_keeps_to_loopback():
    processes = [each for each in psutil.Process().children(recursive=True) if each.is_running()]
    hosts, commands = set(), []
    for process in processes:
        try:
            commands += process.cmdline()
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
        except psutil.NoSuchProcess:
            continue
    assert any(word.endswith("gcs_server") for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)  # the one that asks for cloud metadata
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


JOINING = """
import itertools, logging, os, pathlib, sys, time
from hoifast.distributed.workers import parallel_map

def work(chunk, marker=pathlib.Path(sys.argv[2])):
    if chunk == 1 and not marker.exists():
        marker.touch()
        os._exit(1)
    time.sleep(60 * (chunk > 4))
    return chunk

logging.basicConfig()
results = parallel_map(lambda: work, itertools.count(), ray=sys.argv[1])
print(*itertools.islice(results, 5))
results.close()
"""


def test_a_cluster_is_joined_by_address_left_running_and_kept_off_stdout(local_cluster, tmp_path):  # noqa: F811
    """From a process with no connection yet. The fixture's environment keeps it on loopback too.

    A worker dies, which is worth a word, and work is under way at the end, which is not.
    """
    address = local_cluster.get_runtime_context().gcs_address
    command = [sys.executable, "-c", JOINING, address, tmp_path / "died"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "0 1 2 3 4\n", done.stderr
    assert "died" in done.stderr and "ray.kill" not in done.stderr
    assert all(node["Alive"] for node in local_cluster.nodes())
