"""Importing this lets the benchmarks use the tests' model builders."""

import sys
from pathlib import Path

from tflite_accel.generated.networks import mobilenet_v2

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT), str(ROOT / "tests/support")]


def model_or_generated(model: Path | None) -> Path:
    """Return the user's model, or else generate one in build/."""
    if model:
        return model
    print("Model: generated, shaped like MobileNetV2 (224x224, int8), with seeded random weights.")
    path = ROOT / "build/generated_mobilenet_v2_int8.tflite"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(mobilenet_v2())
    return path
