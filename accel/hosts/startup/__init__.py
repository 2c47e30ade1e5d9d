"""The folder that `tflite-accel exec` puts on PYTHONPATH. Any Python may run what is in it."""

OPTIONS_VARIABLE = "TFLITE_ACCEL_EXEC_OPTIONS"  # It holds JSON. sitecustomize.py repeats the name.
