from collections import Counter

import pytest

from woqtool.runtime.hardware import available_memory
from woqtool.runtime.topology import read_macos_topology, read_topology


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def machine(root, cores, no_l3=(), **devices):
    """`cores` lists each core's CPUs. A keyword names a file under /sys/devices, with __ for each slash."""
    files = {f"sys/devices/{name.replace('__', '/')}": content for name, content in devices.items()}
    for siblings in cores:
        for cpu in siblings:
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = ",".join(map(str, siblings))
            if cpu not in no_l3:
                files[f"sys/devices/system/cpu/cpu{cpu}/cache/index3/level"] = 3
    return write(root, files), {cpu for siblings in cores for cpu in siblings}


def pairs(count):
    return [(2 * core, 2 * core + 1) for core in range(count)]


def singles(start, stop):
    return [(cpu,) for cpu in range(start, stop)]


def kinds(topology):
    return dict(Counter(core.kind for core in topology.cores))


def test_a_12900k(tmp_path):
    root, cpus = machine(tmp_path, pairs(8) + singles(16, 24), cpu_core__cpus="0-15", cpu_atom__cpus="16-23")
    topology = read_topology(root, cpus)
    assert (kinds(topology), topology.default_threads) == ({"performance": 8, "efficiency": 8}, 16)
    performance, efficiency = list(range(16)), list(range(16, 24))
    assert topology.homes() == [performance] * 7 + [efficiency] * 8 + [performance] * 8
    masked = read_topology(root, {0, 1, 2, 20})
    assert (kinds(masked), masked.default_threads) == ({"performance": 2, "efficiency": 1}, 3)
    assert masked.homes() == [[0, 1, 2], [20], [0, 1, 2]]


def test_meteor_lake_leaves_out_its_low_power_cores(tmp_path):
    root, cpus = machine(
        tmp_path, pairs(6) + singles(12, 22), no_l3=(20, 21), cpu_core__cpus="0-11", cpu_atom__cpus="12-21"
    )
    topology = read_topology(root, cpus)
    assert (kinds(topology), topology.default_threads) == ({"performance": 6, "efficiency": 8, "low-power": 2}, 14)
    assert not {20, 21} & {cpu for home in topology.homes()[:13] for cpu in home}
    assert read_topology(root, {20, 21}).default_threads == 2


def test_a_hybrid_without_smt(tmp_path):
    topology = read_topology(
        *machine(tmp_path, singles(0, 24), cpu_core__cpus="0-1,10-13,22-23", cpu_atom__cpus="2-9,14-21")
    )
    assert (kinds(topology), topology.default_threads) == ({"performance": 8, "efficiency": 16}, 24)
    assert topology.homes()[0] == [0, 1, 10, 11, 12, 13, 22, 23]


def test_arm_big_little(tmp_path):
    capacities = {
        f"system__cpu__cpu{cpu}__cpu_capacity": value for cpu, value in enumerate([414] * 4 + [870] * 3 + [1024])
    }
    topology = read_topology(*machine(tmp_path, singles(0, 8), no_l3=range(8), **capacities))
    assert (kinds(topology), topology.default_threads) == ({"performance": 4, "efficiency": 4}, 8)
    assert topology.homes() == [[4, 5, 6, 7]] * 3 + [[0, 1, 2, 3]] * 4


def test_two_sockets(tmp_path):
    nodes = {"system__node__node0__cpulist": "0-3,8-11", "system__node__node1__cpulist": "4-7,12-15"}
    topology = read_topology(*machine(tmp_path, [(core, core + 8) for core in range(8)], **nodes))
    assert (Counter(core.node for core in topology.cores), topology.default_threads) == ({0: 4, 1: 4}, 8)
    assert topology.homes()[:7] == [[0, 1, 2, 3, 8, 9, 10, 11]] * 3 + [[4, 5, 6, 7, 12, 13, 14, 15]] * 4


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 32),
        (
            {
                "proc/self/cgroup": "0::/pod/a",
                "sys/fs/cgroup/pod/cpu.max": "400000 100000",
                "sys/fs/cgroup/pod/a/cpu.max": "max 1",
            },
            4,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/a",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100,
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100,
            },
            32,
        ),
    ],
)
def test_a_container_with_a_quota(tmp_path, files, threads):
    topology = read_topology(*machine(write(tmp_path, files), pairs(32)))
    assert (topology.default_threads, topology.homes()) == (threads, [])


def test_a_containers_memory_limit(tmp_path):
    assert available_memory(write(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 1000})) == 0


def test_a_system_without_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 6)
    assert read_topology(tmp_path, set(range(12))).default_threads == 6


@pytest.mark.parametrize(("second", "expected"), [("Efficiency", 4), ("Performance", 0)])
def test_macos_cores_are_as_the_system_names_them(second, expected):
    levels = [("Performance", 8), (second, 4)]
    report = "".join(
        f"hw.perflevel{i}.physicalcpu: {n}\nhw.perflevel{i}.name: {name}\n" for i, (name, n) in enumerate(levels)
    )
    kinds = [core.kind for core in read_macos_topology(f"hw.ncpu: 12\n{report}").cores]
    assert kinds == ["performance"] * (12 - expected) + ["efficiency"] * expected
    assert read_macos_topology("hw.ncpu: 8") is None
