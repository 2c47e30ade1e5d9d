"""The kernels, with a folder for each family, such as `gemm/` or `lut/`.

In a family's folder, `step.py` plans the work: it defines a `Step`, whose `emit` calls kernels on a
rectangle of its grid. `call.py` declares each kernel's arguments and settings as a `Call`, which
names the function that builds it. Those builders are in `kernel.py` and `*_kernel.py`. Any other
file helps to plan. Planning imports no kernel file, and so never loads Numba.

The files beside this one are what the families share: `Step`, `Call`, `Emitter`, and the geometry
of a sliding window. `lut/` is a small family to read first.
"""
