import subprocess
import sys

PROGRAM = """
import sys
from guardtrain.cli.startup import load_training_libraries
load_training_libraries()
assert "torchmetrics" in sys.modules and "scipy.stats" not in sys.modules
import scipy.signal
assert scipy.signal.convolve([1, 2], [1, 1]).tolist() == [1, 3, 2]
"""


def test_scipy_is_not_loaded_until_a_users_code_asks_for_it():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
