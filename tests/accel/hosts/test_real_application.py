"""openWakeWord, as pip installs it, hears its word through `install` and through `exec`."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import RUNTIME_NAME
from processes import execute
from speech import ALEXA, speak

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(
        RUNTIME_NAME != "tflite_runtime",
        reason="openWakeWord needs tflite-runtime, which `make test-all` runs up to Python 3.11",
    ),
]

PACKAGES = Path(sys.prefix, "application")  # The Makefile fills it.
APPLICATION = """
import json, sys
import numpy, openwakeword
numpy.random.seed(0)  # openWakeWord fills its buffers with noise.
frames = openwakeword.Model(["alexa"]).predict_clip(sys.argv[1])
print(json.dumps([float(frame["alexa"]) for frame in frames]))
"""
INSTALL = "import tflite_accel; tflite_accel.install(logging_severity='info')"
EXEC = [sys.executable, "-m", "tflite_accel", "exec", "-o", "logging-severity=info", "--"]


def test_openwakeword_gives_the_same_scores(tmp_path):
    """This is one test, since each of several workers would compile the same kernels."""
    assert (PACKAGES / "openwakeword").is_dir(), "`make test-tflite-runtime` installs it"
    speak(ALEXA, clip := tmp_path / "alexa.wav")

    def listen(*prefix, preamble=""):
        words = [*prefix, sys.executable, "-c", preamble + APPLICATION, clip]
        # It comes without bytecode, and three runs would compile scikit-learn three times.
        result = execute(words, PYTHONPATH=PACKAGES, PYTHONDONTWRITEBYTECODE="")
        return json.loads(result.stdout), result.stderr

    stock, log = listen()
    assert "tflite-accel" not in log
    assert max(stock[:12]) < 0.01 and max(stock) > 0.9  # A second of silence comes first.

    for scores, log in (listen(preamble=INSTALL), listen(*EXEC)):
        models = re.findall(r"([\w.]+)\.tflite gets the delegate", log)
        assert models == ["alexa_v0.1", "melspectrogram", "embedding_model"], log
        assert len(re.findall(r"claimed (\d+) of \1 nodes", log)) == len(models), log
        assert "without the delegate" not in log
        np.testing.assert_allclose(scores, stock, atol=1e-3)
        assert scores != stock  # Other kernels round in another way.
