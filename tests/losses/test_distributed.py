"""Real processes that hold different rows must get the gradients of one process that holds them all."""

import os
import subprocess
import sys


def test_ranks_agree_with_one_process(request):
    script = request.config.rootpath / "tests" / "ranks_script.py"
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}  # a pool of threads would not survive the fork
    command = [sys.executable, script, "3,2", "4,0,7"]
    done = subprocess.run(command, env=one_thread, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("all cases agree") == 2 + 3
