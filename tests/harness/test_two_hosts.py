"""Runs across two hosts, each with its own network, name and boot id, made on this machine from Linux namespaces."""

import contextlib
import shutil
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

import epgate

pytestmark = pytest.mark.slow

NAMESPACES = ["--net", "--mount", "--uts"]
ONE_MODE = ["--gate", "delivery", "--routing", "idle-rank", "--shrink", "0"]


class Node:
    def __init__(self, project, number, first=None):
        self.project, self.number, self.name = project, number, f"node{number}"
        unshare = [*first.enter, "unshare"] if first else ["unshare", "--map-root-user"]
        command = [*unshare, *NAMESPACES, "sh", "-c", "echo ready; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--preserve-credentials", *NAMESPACES]
        self.enter.append(f"--wd={project.folder}")
        if self.holder.stdout.readline() != "ready\n":
            raise subprocess.CalledProcessError(self.holder.wait(), command)
        self.namespace = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        assert self.namespace != Path("/proc/self/ns/net").readlink()  # all that lives in it will be killed

    def do(self, *words):
        subprocess.run([*self.enter, *map(str, words)], check=True)

    def replace_file(self, path, text):
        """For this node alone."""
        (own := self.project.folder / f".{uuid.uuid4()}").write_text(text)
        self.do("mount", "--bind", own, path)

    def connect(self):
        other = 1 - self.number
        self.do("hostname", self.name)
        # As on Debian and Ubuntu, a machine's own name is a loopback address.
        self.replace_file("/etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n10.0.0.{other + 1} node{other}\n")
        self.replace_file("/proc/sys/kernel/random/boot_id", str(uuid.uuid4()))
        self.do("ip", "address", "add", f"10.0.0.{self.number + 1}/24", "dev", "link0")
        for link in ("lo", "link0"):
            self.do("ip", "link", "set", "dev", link, "up")

    def launch(self, ranks, *words):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {self.number} --master-addr node0"
        launcher = [*torchrun.split(), "--nproc-per-node", str(ranks)]
        return self.project.start("run", *words, launcher=launcher, prefix=self.enter)

    def processes(self):
        """All that live in this node's network namespace, but for the one that holds it open."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.holder.pid and Path(f"/proc/{process.pid}/ns/net").readlink() == self.namespace:
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self):
        self.kill_all()
        self.holder.communicate()


@pytest.fixture
def nodes(project):
    shutil.copy(Path(__file__).with_name("unruly.py"), project.folder)
    with contextlib.ExitStack() as stack:
        try:
            first = stack.enter_context(contextlib.closing(Node(project, 0)))
            second = stack.enter_context(contextlib.closing(Node(project, 1, first)))
            first.do(*f"ip link add name link0 type veth peer name link0 netns {second.holder.pid}".split())
            first.connect()
            second.connect()
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"two network namespaces cannot be made here: {error}")
        yield first, second


def finish(project, nodes, launched):
    """The exit codes and rank 0's output, once no process is left on either node."""
    (first, text), (second, other) = map(project.finish, launched)
    project.wait_until(lambda: not any(node.processes() for node in nodes))
    return (first, second), text + other


def passes(project):
    return [result for one in project.receipts() for result in one.results if one.outcome(result) == "passed"]


def test_eight_ranks_on_each_pass_every_transport_gate(project, nodes):
    codes, text = finish(project, nodes, [node.launch(8, "--subject", "all-to-all") for node in nodes])
    assert codes == (0, 0), text
    (receipt,) = project.receipts()
    assert (receipt.setting.world, receipt.setting.topology, receipt.setting.nodes) == (16, "multi-node", 2)
    assert len(passes(project)) == len(receipt.results) > 30


@pytest.mark.parametrize("what", ["subject", "library", "gates"])
def test_a_node_with_other_code_passes_nothing(project, nodes, what):
    site = project.folder / "site-packages"
    files = {
        "subject": project.folder / "mine.py",
        "library": site / "kernels.py",
        "gates": Path(epgate.__file__).parent / "gates/__init__.py",
    }
    (site / "kernels-1.0.dist-info").mkdir(parents=True)
    (site / "kernels-1.0.dist-info/METADATA").write_text("Name: kernels\nVersion: 1.0\n")
    (site / "kernels-1.0.dist-info/RECORD").write_text("kernels.py,,\n")
    files["library"].write_text("from epgate.subjects.transports.all_to_all import AllToAll\n")
    files["subject"].write_text("import kernels\nclass Mine(kernels.AllToAll): ...\n")
    project.environment["PYTHONPATH"] = f"{site}:{project.environment.get('PYTHONPATH', '')}".rstrip(":")
    project.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    nodes[1].replace_file(files[what], files[what].read_text() + "OTHER = True\n")
    codes, text = finish(project, nodes, [node.launch(1, "--subject", "mine.py:Mine", *ONE_MODE) for node in nodes])
    assert 0 not in codes and "not measured" in text.lower() and not passes(project), text


@pytest.mark.parametrize("how", ["dies", "is cut off"])
def test_a_node_that_is_lost_in_mid_case_fails_no_subject_and_passes_nothing(project, nodes, how):
    launched = [node.launch(1, "--subject", "unruly.py:Hangs", "--timeout", 500, *ONE_MODE) for node in nodes]
    project.wait_until((project.folder / "hanging").exists)
    if how == "dies":
        nodes[1].kill_all()
    else:
        nodes[1].do("ip", "link", "set", "dev", "link0", "down")
    codes, text = finish(project, nodes, launched)
    assert 0 not in codes and "the host of rank 1 has gone" in text, text
    (receipt,) = project.receipts()
    assert not receipt.complete and {receipt.outcome(result) for result in receipt.results} == {"not_measured"}
