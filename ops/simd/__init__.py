"""The vector types and operations that kernels are written in.

`vector` has the values whose operators emit LLVM IR. `portable` defines the hooks, which are the
operations that a tier may implement in its own way, and `arm` and `x86` override them.
"""
