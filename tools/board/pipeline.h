/* One core: dispatch, issue queues, pipes, a reorder window and a branch predictor. */

enum { HORIZON = 1 << 16, TABLE = 1 << 14, LONGEST_BLOCK = 512 };
typedef struct block { struct block *next; uint64_t pc, count, runs, cycles; instruction instructions[]; } block;
typedef struct {
    uint64_t now, retired, count, ready[REGISTERS], chained[REGISTERS], retire[256];
    int dispatched, waiting[3];
    struct { uint16_t busy; uint8_t leaving[3]; } cycle[HORIZON];
    uint64_t history, target[TABLE];
    int8_t by_history[TABLE], by_address[TABLE], trusts_history[TABLE];
    uint64_t address[LONGEST_BLOCK]; /* of each instruction of the block that is running */
    block *running;
    caches *caches;
} core;

static int ideal_memory, ideal_branches; /* to see what each costs */

static void advance(core *c, uint64_t t) {
    for (; c->now < t; c->now++, c->dispatched = 0) {
        typeof(*c->cycle) *past = c->cycle + c->now % HORIZON;
        for (int q = 0; q < 3; q++) c->waiting[q] -= past->leaving[q];
        *past = (typeof(*past)){0};
    }
}

/* Takes the first free cycles of these pipes, and gives the last. */
static uint64_t occupy(core *c, unsigned pipes, int cycles, uint64_t t) {
    for (; cycles && pipes; cycles--) {
        unsigned idle;
        while (!(idle = pipes & ~c->cycle[t % HORIZON].busy)) t++;
        /* A real scheduler balances its queues, so what can go anywhere takes the less wanted pipe. */
        unsigned before = idle & ~c->cycle[(t + 1) % HORIZON].busy;
        if (before) idle = before;
        c->cycle[t % HORIZON].busy |= c->count & 1 ? idle & -idle : 1u << (31 - __builtin_clz(idle));
    }
    return t;
}

static void nudge(int8_t *counter, int up) { *counter = up ? MIN(*counter + 1, 1) : MAX(*counter - 1, -2); }

/* A tournament between a table by address and one by the last 24 outcomes. */
static int foresees(core *c, enum kind kind, uint64_t pc, uint64_t next) {
    unsigned own = pc / 4 % TABLE, mixed = ((c->history & 0xFFFFFF) * 0x9E3779B97F4A7C15u >> 50 ^ own) % TABLE;
    if (kind == INDIRECT) {
        int right = c->target[mixed] == next;
        return c->target[mixed] = next, c->history = c->history << 2 ^ next / 4 % 64, right;
    }
    int taken = next != pc + 4, first = (c->by_history[mixed] >= 0) == taken, second = (c->by_address[own] >= 0) == taken;
    int right = c->trusts_history[own] >= 0 ? first : second;
    if (first != second) nudge(c->trusts_history + own, first);
    nudge(c->by_history + mixed, taken), nudge(c->by_address + own, taken);
    c->history = c->history << 1 | taken;
    return right;
}

static uint64_t access_memory(core *c, const instruction *i, uint64_t pc, uint64_t address, uint64_t t) {
    uint64_t ready = t += translate(c->caches, address);
    for (uint64_t line = address / LINE; line <= (address + i->bytes - 1) / LINE; line++) {
        if (i->kind == PREFETCH) prefetch(c->caches, line, t, 1);
        else if (i->kind != STORE && i->kind != VSTORE) ready = MAX(ready, load(c->caches, pc, line, t));
        if (i->kind == STORE || i->kind == VSTORE || i->kind == BARRIER) ready = MAX(ready, store(c->caches, pc, line, t));
    }
    return MIN(ready, c->now + HORIZON / 2);
}

/* Gives when it is done. */
static uint64_t execute(core *c, const instruction *i, uint64_t pc, uint64_t address) {
    const core_type *type = the->core;
    timing cost = type->of[i->kind];
    int queue = i->kind >= V_ALU ? 2 : i->kind >= BARRIER, is_memory = queue == 1;
    int parts = i->kind == V_TBL && type->width > 3 ? MAX(1, 2 * i->parts - 5 + (i->parts == 3)) : i->parts;
    if (c->dispatched >= type->width) advance(c, c->now + 1);
    if (type->window) {
        advance(c, c->retire[(c->count - type->window) % 256]);
        while (c->waiting[queue] >= type->queue[queue]) advance(c, c->now + 1);
    }
    if (i->kind == BARRIER) advance(c, c->retired);
    uint64_t t = MAX(c->now, c->chained[i->accumulator]);
    for (int n = 0; n < i->reads; n++) t = MAX(t, c->ready[i->read[n]]);
    uint64_t issued = occupy(c, cost.pipes, parts * (i->wide ? cost.wide : cost.narrow), t), done = issued;
    if (is_memory && address && !ideal_memory) done = access_memory(c, i, pc, address, issued);
    if (type->window) c->waiting[queue]++, c->cycle[issued % HORIZON].leaving[queue]++;
    else advance(c, done); /* a miss stops it */
    if (i->shuffles && type->window) done = occupy(c, type->of[V_ALU].pipes, i->shuffles, done + cost.latency) + 2 - cost.latency;
    c->dispatched += is_memory && type->window ? parts : 1;
    for (int n = 0; n < i->writes; n++) {
        c->ready[i->write[n]] = done + cost.latency;
        c->chained[i->write[n]] = done + (i->accumulator == NONE ? cost.latency : cost.chained);
    }
    if (i->base != NONE) c->chained[i->base] = c->ready[i->base] = MAX(c->now, c->ready[i->base]) + 1;
    c->ready[NONE] = c->chained[NONE] = 0;
    c->retire[c->count++ % 256] = c->retired = MAX(c->retired, done + cost.latency);
    return done;
}

/* A block is timed once it has run, and so its addresses and its successor are known. */
static void finish_block(core *c, uint64_t next) {
    const block *b = c->running;
    for (size_t n = 0; b && n < b->count; n++) {
        const instruction *i = b->instructions + n;
        uint64_t pc = b->pc + 4 * n, done = execute(c, i, pc, c->address[n]);
        c->address[n] = 0;
        if (ideal_branches || (i->kind != BRANCH && i->kind != INDIRECT)) continue;
        if (!foresees(c, i->kind, pc, next)) advance(c, done + the->core->penalty);
    }
}
