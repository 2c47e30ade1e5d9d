/* The machines. Pipes and latencies follow Arm's optimization guides. Memory follows published
 * microbenchmarks, and the prefetchers are guesses. */

enum { B = 1, I0 = 2, I1 = 4, M = 8, L0 = 16, L1 = 32, L2 = 64, S = 128, V0 = 256, V1 = 512, V2 = 1024, V3 = 2048 };
enum { I = I0 | I1, V01 = V0 | V1, V02 = V0 | V2, V13 = V1 | V3, VX = V01 | V2 | V3 };

/* It takes `narrow` or `wide` cycles of any of its pipes. A chain of accumulations takes `chained` each. */
typedef struct { uint16_t pipes; uint8_t narrow, wide, latency, chained; } timing;

typedef struct {
    int width, window, queue[3], penalty; /* a window of 0 runs in order; queues: integer, memory, vector */
    int misses, streams, stride, near, far; /* in flight; the prefetcher's streams, longest stride, and lead in lines */
    timing of[KINDS];
} core_type;

static const core_type a53 = {2, 0, {0}, 8, 3, 4, 4, 2, 4, {
    [ALU] = {I, 1, 1, 1, 1}, [SHIFTED] = {I, 1, 1, 2, 2}, [MUL] = {M, 1, 1, 3, 1}, [DIV] = {M, 8, 8, 8, 8},
    [BRANCH] = {B, 1, 1, 1, 1}, [JUMP] = {B, 1, 1, 1, 1}, [INDIRECT] = {B, 1, 1, 1, 1}, [BARRIER] = {L0, 1, 1, 8, 8},
    [LOAD] = {L0, 1, 2, 3, 3}, [STORE] = {L0, 1, 1, 1, 1}, [PREFETCH] = {L0, 1, 1, 1, 1},
    [VLOAD] = {V01, 2, 4, 3, 3}, [VSTORE] = {L0, 1, 1, 1, 1}, /* a vector load holds up the vector unit */
    [V_ALU] = {V01, 1, 2, 2, 2}, [V_TBL] = {V01, 2, 2, 2, 2}, [V_MUL] = {V01, 1, 2, 4, 1}, [V_MULL] = {V01, 2, 2, 4, 1},
    [V_ADALP] = {V01, 2, 2, 4, 2}, [V_SHIFT] = {V01, 1, 2, 2, 2}, [V_SHIFT_SAT] = {V01, 2, 2, 3, 3},
    [V_SHIFT_REG] = {V01, 1, 2, 3, 3}, [V_REDUCE] = {V01, 2, 2, 4, 4}, [F_ADD] = {V01, 1, 2, 4, 4},
    [F_MUL] = {V01, 1, 2, 4, 4}, [F_FMA] = {V01, 1, 2, 8, 4}, [F_CVT] = {V01, 1, 2, 4, 4}, [F_DIV] = {V0, 10, 10, 13, 13},
    [TO_VECTOR] = {I, 1, 1, 2, 1}, [FROM_VECTOR] = {V01, 1, 1, 2, 2}}};

static const core_type a72 = {3, 128, {32, 16, 16}, 15, 6, 8, 32, 0, 16, {
    [ALU] = {I, 1, 1, 1, 1}, [SHIFTED] = {M, 1, 1, 2, 2}, [MUL] = {M, 2, 2, 4, 2}, [DIV] = {M, 10, 10, 10, 10},
    [BRANCH] = {B, 1, 1, 1, 1}, [JUMP] = {B, 1, 1, 1, 1}, [INDIRECT] = {B, 1, 1, 1, 1}, [BARRIER] = {S, 1, 1, 20, 20},
    [LOAD] = {L0, 1, 1, 4, 4}, [STORE] = {S, 1, 2, 1, 1}, [PREFETCH] = {L0, 1, 1, 1, 1},
    [VLOAD] = {L0, 1, 1, 5, 5}, [VSTORE] = {S, 1, 2, 1, 1},
    [V_ALU] = {V01, 1, 1, 3, 3}, [V_TBL] = {V01, 1, 3, 6, 6}, [V_MUL] = {V0, 1, 2, 4, 1}, [V_MULL] = {V0, 1, 1, 4, 1},
    [V_ADALP] = {V1, 1, 1, 4, 1}, [V_SHIFT] = {V1, 1, 1, 3, 3}, [V_SHIFT_SAT] = {V1, 1, 1, 4, 4},
    [V_SHIFT_REG] = {V1, 1, 2, 4, 4}, [V_REDUCE] = {V1, 1, 2, 6, 6}, [F_ADD] = {V01, 1, 2, 4, 4},
    [F_MUL] = {V01, 1, 2, 4, 4}, [F_FMA] = {V01, 1, 2, 7, 3}, [F_CVT] = {V0, 1, 2, 3, 3}, [F_DIV] = {V0, 8, 16, 3, 3},
    [TO_VECTOR] = {L0, 1, 1, 8, 3}, [FROM_VECTOR] = {L0, 1, 1, 5, 5}}};

#define NEOVERSE(INT, LOADS, ANY, EVEN, ODD) \
    [ALU] = {INT, 1, 1, 1, 1}, [SHIFTED] = {M, 1, 1, 2, 2}, [MUL] = {M, 2, 2, 3, 1}, [DIV] = {M, 10, 10, 3, 3}, \
    [BRANCH] = {B, 1, 1, 1, 1}, [JUMP] = {B, 1, 1, 1, 1}, [INDIRECT] = {B, 1, 1, 1, 1}, [BARRIER] = {L0, 1, 1, 15, 15}, \
    [LOAD] = {LOADS, 1, 1, 4, 4}, [STORE] = {L0 | L1, 1, 1, 1, 1}, [PREFETCH] = {LOADS, 1, 1, 1, 1}, \
    [VLOAD] = {LOADS, 1, 1, 5, 5}, [VSTORE] = {V01, 1, 1, 1, 1}, \
    [V_ALU] = {ANY, 1, 1, 2, 2}, [V_TBL] = {V01, 1, 1, 2, 2}, [V_MULL] = {EVEN, 1, 1, 4, 1}, [V_DOT] = {ANY, 1, 1, 3, 1}, \
    [V_BF16] = {ANY, 1, 1, 5, 3}, [V_ADALP] = {ODD, 1, 1, 4, 1}, [V_SHIFT] = {ODD, 1, 1, 2, 2}, \
    [V_SHIFT_SAT] = {ODD, 1, 1, 4, 4}, [V_SHIFT_REG] = {ODD, 1, 1, 4, 4}, [V_REDUCE] = {ODD, 1, 2, 4, 4}, \
    [F_ADD] = {ANY, 1, 1, 2, 2}, [F_MUL] = {ANY, 1, 1, 3, 3}, [F_FMA] = {ANY, 1, 1, 4, 2}, [F_CVT] = {EVEN, 1, 2, 3, 3}, \
    [F_DIV] = {EVEN, 4, 8, 3, 3}, [TO_VECTOR] = {M, 1, 1, 4, 2}, [FROM_VECTOR] = {V1, 1, 1, 2, 2}

static const core_type a76 = {4, 128, {48, 24, 32}, 11, 20, 32, 128, 4, 24, {
    NEOVERSE(I | M, L0 | L1, V01, V0, V1), [V_MUL] = {V0, 1, 2, 4, 1}}};
static const core_type v1 = {8, 256, {80, 48, 56}, 11, 20, 32, 128, 4, 32, {
    NEOVERSE(I | M | S, L0 | L1 | L2, VX, V02, V13), [V_MUL] = {V02, 1, 1, 4, 1}}};

typedef struct { int kib, ways, latency, gap; } level; /* in cycles; `gap` between one core's lines */
typedef struct {
    const char *name;
    const core_type *core;
    double ghz, dram_ns, dram_gb_per_s;
    level l1, l2, shared; /* a level 2 cache that the cores share is given as `shared` */
    int snoop;            /* cycles for a line that another core has written */
    int page_bits;
} board;

static const board boards[] = {
    {"zero2", &a53, 1.0, 175, 2.1, {32, 4}, {0}, {512, 16, 12, 8}, 40, 12},
    {"pi3", &a53, 1.4, 180, 2.1, {32, 4}, {0}, {512, 16, 12, 8}, 40, 12},
    {"pi4", &a72, 1.8, 150, 3.6, {32, 2}, {0}, {1024, 16, 18, 8}, 80, 12},
    {"pi5", &a76, 2.4, 120, 8.0, {64, 4}, {512, 8, 8, 2}, {2048, 16, 42, 6}, 80, 14},
    {"graviton3", &v1, 2.6, 110, 60, {64, 4}, {1024, 8, 8, 2}, {8192, 16, 80, 5}, 110, 12},
};
