"""Test the generated MobileNet V2 from end to end. It needs no model file."""

import numpy as np
import pytest
from oracle import check, litert, random_inputs, run

from tflite_accel.generated.networks import mobilenet_v2


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
def test_a_generated_mobilenet_runs_whole(tier, dtype):
    check(mobilenet_v2(dtype, size=64, width=0.25), tier, threads=2)


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_no_layer_of_the_generated_mobilenet_dies_or_saturates(dtype):
    interpreter = litert.Interpreter(
        model_content=mobilenet_v2(dtype),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    _, logits = run(interpreter, random_inputs(interpreter))
    for node in interpreter._get_ops_details()[:-1]:
        values = interpreter.get_tensor(node["outputs"][0])
        assert len(np.unique(values)) > 64, node
        assert np.mean(values == np.iinfo(dtype).max) < 0.05, node
    assert np.mean(run(interpreter, random_inputs(interpreter, seed=1))[1] != logits) > 0.25
