import pytest

from bpfast.system import limits


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_memory_limit_of_an_ancestor_cgroup_applies(tmp_path, monkeypatch, membership, limit_path):
    (tmp_path / limit_path).parent.mkdir(parents=True)
    (tmp_path / limit_path).write_text("123456789\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "PROCESS_CGROUPS", tmp_path / "cgroup")
    assert limits.get_memory_limit.__wrapped__() == 123456789
