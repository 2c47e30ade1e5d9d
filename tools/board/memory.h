/* Caches, prefetchers and DRAM. Every line remembers when it arrives, so a prefetch can be late. */

enum { CORES = 4, LINE = 64, BUCKET = 256, BUCKETS = 4096, STORE_BACKLOG = 500, STREAMING_FROM = 4 };
typedef struct { uint64_t line, ready, used; uint8_t dirty, owned, ahead; } entry;
typedef struct { entry *entries; unsigned sets, ways; uint64_t clock; } cache;
typedef struct { uint64_t key, line, used; int64_t stride; int run, lead; } stream;
typedef struct {
    cache l1, l2;
    uint64_t miss[32], l2_free, shared_free, trained, stored, streak;
    stream sequential[32], strided[64];
    uint64_t near_pages[64], far_pages[1024];
} caches;

static const board *the;
static caches private[CORES];
static cache shared;
static struct { uint64_t number, room; } bus[BUCKETS];
enum { INTERVAL = 1024, INTERVALS = 1 << 23 };
static uint16_t dram_lines[INTERVALS]; /* those that the bus carried in each interval of cycles */

static void make_cache(cache *c, level l) {
    free(c->entries);
    *c = (cache){calloc(l.kib * 16 + 1, sizeof(entry)), l.kib ? l.kib * 16 / l.ways : 0, l.ways};
}

static entry *set_of(cache *c, uint64_t line) { /* a page lies anywhere in physical memory */
    uint64_t frame = (line >> 6) * 0x9E3779B97F4A7C15u >> 40;
    return c->entries + ((frame << 6 | (line & 63)) & (c->sets - 1)) * c->ways;
}

static entry *find(cache *c, uint64_t line) {
    entry *set = c->sets ? set_of(c, line) : NULL;
    for (unsigned way = 0; way < c->ways; way++)
        if (set[way].line == line) return set[way].used = ++c->clock, set + way;
    return NULL;
}

/* Gives what it evicts. */
static entry insert(cache *c, entry new) {
    entry *set = set_of(c, new.line), *oldest = set;
    for (unsigned way = 1; way < c->ways; way++)
        if (set[way].used < oldest->used) oldest = set + way;
    if (c == &shared && !the->l2.kib && oldest->line) oldest = set + random() % c->ways; /* as the A53 and A72 do */
    entry old = *oldest;
    new.used = ++c->clock, *oldest = new;
    return old;
}

/* When the bus, which all cores share, has room for a line. */
static uint64_t dram_turn(uint64_t t) {
    double rate = BUCKET * the->dram_gb_per_s / the->ghz / LINE;
    for (uint64_t number = t / BUCKET;; number++) {
        typeof(*bus) *b = bus + number % BUCKETS;
        if (b->number != number) b->number = number, b->room = (uint64_t)((number + 1) * rate) - (uint64_t)(number * rate);
        if (b->room) return dram_lines[number * BUCKET / INTERVAL % INTERVALS]++, b->room--, MAX(t, number * BUCKET);
    }
}

/* Gives when the write-back, if any, gets the bus. */
static uint64_t keep_shared(entry e, uint64_t t) {
    entry *there = find(&shared, e.line);
    if (there) return there->dirty |= e.dirty, t;
    return insert(&shared, e).dirty ? dram_turn(t) : t;
}

/* A private level 2 cache has the shared one as its victim cache. */
static uint64_t keep(caches *c, entry e, uint64_t t) {
    if (c->l2.sets) e = insert(&c->l2, e);
    return e.line ? keep_shared(e, t) : t;
}

static cache *outermost(caches *c) { return c->l2.sets ? &c->l2 : &c->l1; }

/* When a line that missed the level 1 cache can be had. */
static uint64_t fetch(caches *c, uint64_t line, uint64_t t) {
    entry *e = find(&c->l2, line);
    if (e) return c->l2_free = MAX(c->l2_free, t - MIN(t, 32)) + the->l2.gap, MAX(MAX(t, c->l2_free), e->ready) + the->l2.latency;
    c->shared_free = MAX(c->shared_free, t - MIN(t, 32)) + the->shared.gap, t = MAX(t, c->shared_free);
    uint64_t ready = 0;
    for (caches *other = private; other < private + CORES && !ready; other++) {
        if (other == c || !(e = find(outermost(other), line)) || !(e->owned || c->l2.sets)) continue;
        ready = MAX(t + the->snoop, e->ready), e->owned = 0;
        if ((e = find(&other->l1, line))) e->owned = 0;
    }
    uint8_t dirty = 0;
    if ((e = find(&shared, line))) {
        ready = MAX(ready, MAX(t + the->shared.latency, e->ready));
        if (!c->l2.sets) return ready;
        dirty = e->dirty, *e = (entry){0};
    }
    if (!ready) ready = dram_turn(t) + the->dram_ns * the->ghz;
    keep(c, (entry){line, ready, .dirty = dirty}, t);
    return ready;
}

static uint64_t *first_miss_slot(caches *c) {
    uint64_t *first = c->miss;
    for (int n = 1; n < the->core->misses; n++)
        if (c->miss[n] < *first) first = c->miss + n;
    return first;
}

static uint64_t fill(caches *c, uint64_t line, uint64_t t, int ahead) {
    uint64_t *slot = first_miss_slot(c);
    *slot = fetch(c, line, MAX(t, *slot));
    insert(&c->l1, (entry){line, *slot, .ahead = ahead});
    return *slot;
}

/* A prefetch is dropped if it would have to wait. */
static void prefetch(caches *c, uint64_t line, uint64_t t, int into_l1) {
    if (find(&c->l1, line)) return;
    if (into_l1 && *first_miss_slot(c) <= t) fill(c, line, t, 1);
    else if (!find(c->l2.sets ? &c->l2 : &shared, line)) fetch(c, line, t);
}

static void run_ahead(caches *c, stream *s, uint64_t line, uint64_t t) {
    int far = MIN(the->core->far, 2 * ++s->run);
    for (s->lead = MAX(s->lead - 1, 0); s->lead < far;) prefetch(c, line + ++s->lead * s->stride, t, 0);
    for (int n = 1; n <= MIN(the->core->near, s->run); n++) prefetch(c, line + n * s->stride, t, 1);
}

static void train(caches *c, uint64_t pc, uint64_t line, uint64_t t) {
    stream *s = c->strided + pc / 4 % 64, *oldest = c->sequential;
    int64_t stride = line - s->line;
    if (s->key == pc && stride == s->stride && llabs(stride) > 1 && llabs(stride) <= the->core->stride)
        run_ahead(c, s, line, t);
    else *s = (stream){pc, .stride = s->key == pc ? stride : 0};
    s->line = line;
    for (s = c->sequential; s < c->sequential + the->core->streams; s++) {
        if (s->line + 1 == line) return s->line = line, s->used = ++c->trained, run_ahead(c, s, line, t);
        if (s->used < oldest->used) oldest = s;
    }
    *oldest = (stream){.line = line, .used = ++c->trained, .stride = 1};
}

/* The cycles that the two TLBs add. */
static int translate(caches *c, uint64_t address) {
    uint64_t page = address >> the->page_bits, *near = c->near_pages + page % 64, *far = c->far_pages + page % 1024;
    int cycles = *near == page ? 0 : *far == page ? 6 : 60;
    return *near = *far = page, cycles;
}

/* When the data are in the level 1 cache. */
static uint64_t load(caches *c, uint64_t pc, uint64_t line, uint64_t t) {
    entry *e = find(&c->l1, line);
    if (e && !e->ahead) return MAX(t, e->ready);
    uint64_t ready = e ? (e->ahead = 0, MAX(t, e->ready)) : fill(c, line, t, 0);
    train(c, pc, line, t);
    return ready;
}

/* When the core may go on. A line is read before it is written, except in Arm's write streaming. */
static uint64_t store(caches *c, uint64_t pc, uint64_t line, uint64_t t) {
    entry *e = find(&c->l1, line), written = {line, t, .dirty = 1, .owned = 1};
    if (e && e->owned) return t;
    c->streak = line == c->stored + 1 ? c->streak + 1 : 0, c->stored = line;
    if (c->streak < STREAMING_FROM) {
        if (!e) t = MAX(t, *first_miss_slot(c));
        load(c, pc, line, t), e = find(&c->l1, line);
    }
    if (e) e->owned = 1;
    else insert(&c->l1, written);
    for (caches *other = private; other < private + CORES; other++) {
        if (other != c && (e = find(&other->l1, line))) *e = (entry){0};
        if (other != c && (e = find(&other->l2, line))) *e = (entry){0};
    }
    if ((e = find(&c->l2, line))) return e->dirty = e->owned = 1, t;
    if (c->l2.sets && (e = find(&shared, line))) *e = (entry){0};
    c->shared_free = MAX(c->shared_free, t - MIN(t, 32)) + the->shared.gap;
    uint64_t done = MAX(keep(c, written, t), c->shared_free);
    return MAX(t, done - MIN(done, STORE_BACKLOG));
}
