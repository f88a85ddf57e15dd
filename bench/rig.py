"""What a workload runs on: servers that end with it, the sample shop, and a place for its figures."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

CORES = sorted(os.sched_getaffinity(0))
ON_PROXY_CORE = ["taskset", "-c", str(CORES[0])]
ON_CLIENT_CORE = ["taskset", "-c", str(CORES[-1])]
# Between the demo's ports and the kernel's ephemeral ones.
PORTS = random.sample(range(30_000, 32_000), 2_000)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    while is_listening(port := PORTS.pop()):
        pass
    return port


def get_json(url: str) -> Any:
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return json.load(response)


def output(command: Sequence[object]) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


@contextmanager
def frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int = 0
    admin: str = ""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if ready():
                    return
            except OSError:
                pass
            time.sleep(0.02)
        raise RuntimeError(f"{self.process.args!r} did not get ready:\n{self.log.read_text()[-2000:]}")

    def status(self) -> Any:
        return get_json(f"{self.admin}/status")

    def reasons(self) -> Counter[str]:
        """seawall's requests so far, by how they were answered. A peer has none."""
        routes = self.status()["routes"] if self.admin else []
        return sum((Counter(route["requests"]) for route in routes), Counter())

    def until_live(self) -> None:
        self.until(lambda: self.status()["state"] == "live")

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)

    def megabytes(self, which: str = "VmRSS") -> float:
        """Resident memory: VmRSS is now, and VmHWM is the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{which}:")[1].split()[0]) * 1024 / 1e6

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and its children, living and dead."""
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    total = 0
    for each in [pid, *map(int, children)]:
        try:
            total += sum(map(int, Path(f"/proc/{each}/stat").read_text().rsplit(")")[-1].split()[11:15]))
        except OSError:
            continue
    return total / os.sysconf("SC_CLK_TCK")


@dataclass
class Rig:
    binary: Path
    dir: Path
    rounds: int
    seconds: int
    quick: bool
    paths: Path | None
    stack: ExitStack
    shop: dict[str, str] = field(default_factory=dict)
    # For each subject and metric, a figure from each round.
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def record(self, subject: str, **figures: float) -> None:
        for metric, value in figures.items():
            self.figures.setdefault(subject, {}).setdefault(metric, []).append(value)

    def file(self, text: str) -> Path:
        path = self.dir / f"{random.getrandbits(48):x}"
        path.write_text(text)
        return path

    def spawn(self, command: Sequence[object], port: int = 0) -> Server:
        log = self.file("")
        with log.open("a") as out:
            process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, process_group=0)
        server = Server(process, log, port)
        self.stack.callback(server.stop)
        if port:
            server.until(lambda: is_listening(port))
        return server

    def open_shop(self, *options: str) -> None:
        """Postgres, Redis and the shop's API, new for each workload."""
        size = f"--products={self.size(100_000, 1_000)}"
        demo = self.spawn([self.binary, "demo", "--no-proxy", "--json", "--api-port=0", size, *options])
        demo.until(lambda: demo.log.read_text().endswith("}\n"))
        self.shop = json.loads(demo.log.read_text().splitlines()[-1])

    def psql(self) -> list[str]:
        return [self.shop["psql"], self.shop["postgres"], "-XAtq", "-v", "ON_ERROR_STOP=1"]

    def sql(self, statement: str) -> str:
        return output([*self.psql(), "-c", statement]).strip()

    def origin_reads(self) -> int:
        return int(get_json(self.shop["origin"] + "/demo/stats")["reads"])

    def seawall(self, config: str, origin: str = "", fleet: str = "", pinned: bool = True) -> Server:
        """A live instance with one worker. Those given the same `fleet` share Redis."""
        port, admin = free_port(), f"127.0.0.1:{free_port()}"
        head = f"listen = '127.0.0.1:{port}'\nadmin.listen = '{admin}'\nworkers = 1\n"
        head += f"name = '{fleet or f'alone{port}'}'\npostgres.url = '{self.shop['postgres']}'\n"
        head += f"origin.url = '{origin or self.shop['origin']}'\n"
        head += f"redis.url = '{self.shop['redis']}'\n" if fleet else ""
        command = [self.binary, "run", "--config", self.file(head + config)]
        server = self.spawn([*(ON_PROXY_CORE if pinned else []), *command], port)
        server.admin = f"http://{admin}"
        server.until_live()
        return server

    def load(self, *arguments: object) -> list[object]:
        return [*ON_CLIENT_CORE, self.binary, "load", "--json", "--no-compare", *arguments]


def route(path: str, depends_on: str = "products.id = {id}", extra: str = "") -> str:
    return f"[[route]]\npath = '{path}'\ndepends_on = ['{depends_on}']\n{extra}\n"
