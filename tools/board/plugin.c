/* A QEMU 10.2 plugin that times a program as a four-core Arm board would. docs/simulator.md has the method.
 *   syscall(0x1C10, on)            start or stop. Meanwhile the guest's clocks show the board's time
 *   syscall(0x1C11, ns, &u64)      the DRAM bytes from the start until the board's clock showed ns
 *   syscall(0x1C12, &u64[n][4], n) for each basic block that has run since the last such call: its
 *                                  address, length, runs and cycles
 * Each then fails with ENOSYS. The plugin needs no QEMU headers. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "decode.h"
#include "boards.h"
#include "memory.h"
#include "pipeline.h"

typedef struct { void *data; unsigned len; } byte_array;
byte_array *g_byte_array_new(void);
size_t qemu_plugin_tb_n_insns(void *);
uint64_t qemu_plugin_tb_vaddr(void *);
void *qemu_plugin_tb_get_insn(void *, size_t);
size_t qemu_plugin_insn_data(void *, void *, size_t);
int qemu_plugin_read_register(uintptr_t, byte_array *);
_Bool qemu_plugin_write_memory_vaddr(uint64_t, byte_array *);
void qemu_plugin_register_vcpu_tb_exec_cb(void *, void *, int, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(void *, void *, int, uintptr_t);
void qemu_plugin_register_vcpu_mem_cb(void *, void *, int, int, uintptr_t);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void *);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void *);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t, void *);
void qemu_plugin_reset(uint64_t, void *);
int qemu_plugin_version = 5;

enum { NO_REGISTERS, READS_REGISTERS, READ_WRITE = 3 };
enum { EXIT = 93, FUTEX = 98, NANOSLEEP = 101, GETTIME = 113, CLOCK_SLEEP = 115, GETAFFINITY = 123, YIELD = 124 };
enum { THREADS = 16, QUANTUM = 2000, SYSCALL_NS = 500, WAKER_NS = 2000, WAKE_NS = 8000 };

/* One thread runs at a time: the one whose core is furthest behind. */
static core cores[THREADS];
static enum { FREE, ASLEEP, AWAKE } state[THREADS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turns[THREADS], joined;
static int is_on, turn = -1, round_number, joins;
static uint64_t until, woken_at, started_ns;
static block *blocks; /* all that were translated */
static __thread core *mine;
static __thread int my_round;
static __thread uint64_t arguments[3];

static core *my_core(void) { return is_on && my_round == round_number ? mine : NULL; }

static int wait_briefly(pthread_cond_t *condition) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    return limit.tv_sec += 2, pthread_cond_timedwait(condition, &lock, &limit);
}

static void pass_turn(void) {
    turn = -1, until = UINT64_MAX;
    for (int n = 0; n < THREADS; n++)
        if (state[n] == AWAKE && (turn < 0 || cores[n].now < cores[turn].now)) turn = n;
    for (int n = 0; n < THREADS; n++)
        if (state[n] == AWAKE && n != turn) until = MIN(until, cores[n].now + QUANTUM);
    if (turn >= 0) pthread_cond_signal(turns + turn);
}

static void await_turn(void) {
    for (int n = mine - cores; is_on && turn != n;) wait_briefly(turns + n);
}

/* A thread keeps its core. Those of a second pool share the workers' caches, but not their time. */
static void join(uint64_t t) {
    pthread_mutex_lock(&lock);
    if (is_on && !my_core()) {
        int n = 0;
        while (n < THREADS && state[n] != FREE) n++;
        if (n == THREADS) fputs("board: too many threads ran\n", stderr), abort();
        mine = cores + n, my_round = round_number;
    }
    if (is_on) {
        advance(mine, t), state[mine - cores] = AWAKE, until = MIN(until, mine->now + QUANTUM), joins++;
        pthread_cond_broadcast(&joined);
        if (turn < 0) pass_turn();
        await_turn();
    }
    pthread_mutex_unlock(&lock);
}

static void on_block(unsigned vcpu, block *b) {
    if (!is_on) return;
    if (!my_core()) join(turn < 0 ? woken_at : cores[turn].now);
    if (!my_core()) return;
    uint64_t before = mine->now;
    finish_block(mine, b->pc);
    if (mine->running) mine->running->runs++, mine->running->cycles += mine->now - before;
    mine->running = b;
    if (mine->now <= until) return;
    pthread_mutex_lock(&lock), pass_turn(), await_turn(), pthread_mutex_unlock(&lock);
}

static void on_access(unsigned vcpu, uint32_t info, uint64_t address, uintptr_t n) {
    if (mine && !mine->address[n]) mine->address[n] = address;
}

static uint64_t read_register(unsigned number) {
    static __thread byte_array *bytes;
    if (!bytes) bytes = g_byte_array_new();
    bytes->len = 0, qemu_plugin_read_register(number + 1, bytes);
    return *(uint64_t *)bytes->data;
}

/* QEMU ignores a prefetch, so its address is worked out here. */
static void on_prefetch(unsigned vcpu, uintptr_t packed) {
    uint32_t w = packed;
    if (!my_core()) return;
    int64_t offset = BIT(24) ? BITS(21, 10) * 8 : BIT(21) ? (int64_t)read_register(RM) << 3 * BIT(12) : (int32_t)(w << 11) >> 23;
    mine->address[packed >> 32] = read_register(RN) + offset;
}

static void on_translate(uint64_t id, void *tb) {
    size_t count = qemu_plugin_tb_n_insns(tb);
    block *b = malloc(sizeof *b + count * sizeof(instruction));
    *b = (block){.pc = qemu_plugin_tb_vaddr(tb), .count = count};
    b->next = __atomic_exchange_n(&blocks, b, __ATOMIC_RELAXED);
    for (size_t n = 0; n < count; n++) {
        void *insn = qemu_plugin_tb_get_insn(tb, n);
        uint32_t word;
        qemu_plugin_insn_data(insn, &word, 4);
        b->instructions[n] = decode(word);
        if (b->instructions[n].kind == PREFETCH)
            qemu_plugin_register_vcpu_insn_exec_cb(insn, on_prefetch, READS_REGISTERS, n << 32 | word);
        else if (b->instructions[n].bytes) qemu_plugin_register_vcpu_mem_cb(insn, on_access, NO_REGISTERS, READ_WRITE, n);
    }
    qemu_plugin_register_vcpu_tb_exec_cb(tb, on_block, NO_REGISTERS, b);
}

static void give(uint64_t address, void *data, unsigned size) {
    qemu_plugin_write_memory_vaddr(address, &(byte_array){data, size});
}

static void give_traffic(uint64_t address, uint64_t ns) {
    uint64_t bytes = 0, intervals = MIN((ns - started_ns) * the->ghz / INTERVAL, INTERVALS);
    for (uint64_t n = 0; n < intervals; n++) bytes += dram_lines[n] * LINE;
    give(address, &bytes, sizeof bytes);
}

static void give_blocks(uint64_t address, uint64_t room) {
    for (block *b = blocks; b; b->runs = b->cycles = 0, b = b->next) {
        uint64_t record[] = {b->pc, b->count, b->runs, b->cycles};
        if (b->runs && room) give(address, record, sizeof record), address += sizeof record, room--;
    }
}

static void subscribe(uint64_t id);
static void switch_to(uint64_t id, int on) {
    pthread_mutex_lock(&lock);
    if (on) {
        struct timespec t;
        clock_gettime(CLOCK_MONOTONIC, &t), started_ns = t.tv_sec * 1000000000ul + t.tv_nsec;
        memset(cores, 0, sizeof cores), memset(state, 0, sizeof state), memset(bus, -1, sizeof bus);
        for (int n = 0; n < THREADS; n++) {
            caches *c = cores[n].caches = private + (n ? 1 + (n - 1) % (CORES - 1) : 0);
            make_cache(&c->l1, the->l1), make_cache(&c->l2, the->l2), *c = (caches){c->l1, c->l2};
        }
        make_cache(&shared, the->shared), round_number++, turn = -1, woken_at = 0;
        memset(dram_lines, 0, sizeof dram_lines);
    }
    is_on = 0;
    for (int n = 0; n < THREADS; n++) pthread_cond_signal(turns + n);
    pthread_mutex_unlock(&lock);
    qemu_plugin_reset(id, subscribe); /* so that other code runs at full speed */
}

static int sleeps(int64_t number) {
    unsigned operation = arguments[1] & 127;
    return number == FUTEX ? operation == 0 || operation == 9 : number == NANOSLEEP || number == CLOCK_SLEEP;
}

static int wanted_on;
static __thread int joins_before;
static void on_syscall(uint64_t id, unsigned vcpu, int64_t number, uint64_t a, uint64_t b, uint64_t c) {
    arguments[0] = a, arguments[1] = b, arguments[2] = c;
    if (number == 0x1C10) switch_to(id, wanted_on = a);
    if (number == 0x1C11) give_traffic(b, a);
    if (number == 0x1C12) give_blocks(a, b);
    if (!my_core()) return;
    advance(mine, MAX(mine->now, mine->retired) + (number == GETTIME ? 30 : SYSCALL_NS) * the->ghz);
    if (number == FUTEX && !sleeps(number)) woken_at = mine->now + WAKE_NS * the->ghz, joins_before = joins;
    if (!sleeps(number) && number != EXIT) return;
    pthread_mutex_lock(&lock);
    state[mine - cores] = number == EXIT ? FREE : ASLEEP, pass_turn();
    pthread_mutex_unlock(&lock);
}

static void on_return(uint64_t id, unsigned vcpu, int64_t number, int64_t result) {
    if (number == GETAFFINITY && result > 0) give(arguments[2], &(uint64_t){(1 << CORES) - 1}, 8);
    if (is_on && sleeps(number)) join(result && my_core() ? 0 : woken_at);
    if (!my_core()) return;
    if (number == GETTIME) {
        uint64_t ns = started_ns + mine->now / the->ghz;
        give(arguments[1], (uint64_t[]){ns / 1000000000, ns % 1000000000}, 16);
    }
    if (number == FUTEX && !sleeps(number) && result > 0) { /* the host may be slow to wake them */
        pthread_mutex_lock(&lock);
        while (joins < joins_before + result && !wait_briefly(&joined)) {}
        pthread_mutex_unlock(&lock);
        advance(mine, mine->now + WAKER_NS * the->ghz);
    }
}

static void subscribe(uint64_t id) {
    qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, on_return);
    if ((is_on = wanted_on)) qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    const char *name = getenv("ARM_BOARD"), *ideal = getenv("ARM_BOARD_IDEAL") ?: "";
    ideal_memory = !!strstr(ideal, "memory"), ideal_branches = !!strstr(ideal, "branches");
    for (size_t n = 0; name && n < sizeof boards / sizeof *boards; n++)
        if (!strcmp(boards[n].name, name)) the = boards + n;
    subscribe(id);
    return !the;
}
