"""Real processes that hold different rows must get the gradients of one process that holds them all."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("sizes", ["3,2", "4,0,7"])
def test_ranks_agree_with_one_process(sizes, request):
    processes = len(sizes.split(","))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = request.config.rootpath / "tests" / "ranks_script.py"
    done = subprocess.run(
        [*command, f"--nproc-per-node={processes}", script, sizes], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("all cases agree") == processes
