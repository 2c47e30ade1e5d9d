"""The GEMM behind convolutions, fully connected layers and matmuls.

It computes `output[rows, channels] = left[rows, depth] @ right[depth, channels]`. A row of the left
operand is the input under one output pixel. That operand is read where it lies, or from a padded
copy, and is never packed. The right operand, the weights, is packed into panels, at load if it is
constant. A tile is `height` rows by a panel's `width` channels, which BLIS and XNNPACK call mr and
nr. Its accumulators stay in registers along the whole depth, so there are no kc blocks.

The loops, from the outside in, are:

    for each task: a rectangle of rows by panels, which one thread takes    graph/schedule
      for each block of rows that fits the cache                            blocking.py, im2col.py
        for each group of a grouped convolution                             step.py
          for each panel                                                    kernel.py
            for each tile down the panel
              start the accumulators, usually from the bias                 start_kernel.py
              for each segment of the rows                                  inner_loop_kernel.py
                for each iteration, of `unroll` k-groups
                  accumulators += left k-groups * right k-groups            ops/simd
              requantize, clamp and store: the epilogue                     ../weighted

The first three loops belong to the plan, and the rest are one compiled kernel.

A segment is a part of a row that is contiguous in the input, such as the pixels under one row of a
filter. A k-group is the `kr` neighbouring elements of the depth that one instruction adds into a
lane: 1 for fmla, 4 for sdot and 8 for smmla. The packed weights are indexed by

    [matrix, panel, segment, k-group, channel within the panel, kr]

so a tile reads its panel straight through. Zeros pad each segment to whole k-groups, and each panel
to whole vectors. The bias and the requantization parameters lie in arrays of their own.

A run is a series of panels of one width, and so of one kernel. A matrix may have a second run, of a
single panel, for the channels that the first leaves over.

`algorithms.py` chooses the inner loop, `tiling.py` the tile's shape, and `panels.py` the Dot.
`runtime_packing.py` packs weights that are not constant, unless `unpacked.py` can leave them as
they are. `batched.py` loops over many pairs of matrices. `amx_kernel.py` replaces the loops from
the panel inward for AMX, and `inner_product_kernel.py` for vectors that run along the depth.
"""
