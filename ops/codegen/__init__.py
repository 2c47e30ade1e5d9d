"""From a kernel's loop nest to a shared library: Numba's lowering, LLVM and ELF."""
