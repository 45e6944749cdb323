/* Pooling of float planes that keeps their size. Each tap is then the whole tensor, shifted, so vectors run on through
 * rows and planes, however short. Masks leave out the lanes in which a tap has crossed an edge. */
#include "pooling_masks.h"

#ifdef ISA_avx512
enum { GROUP = TOGETHER * VL };

struct job {
    const struct shifted_plan *plan;
    const void *source;
    void *target;
    const uint8_t *record;
};

/* Constants, of which each combination has its own loop. A `side` of 0 is known only at run time. With `checks`, it
 * reads only the taps that exist, as it must near the tensor's ends, and keeps NaN. */
struct shape {
    int type, op, side;
    bool checks;
};

/* Where a group starts: in the tensor, and in its plane. */
struct position {
    int64_t at, pixel;
};

#define EACH_LINE(i) for (int64_t i = 0; i < (shape.side ? shape.side : plan->line_count); i++)
#define EACH_TAP(i) for (int64_t i = 0; i < (shape.side ? shape.side : plan->tap_count); i++)

INLINE struct position position_at(const struct shifted_plan *plan, int64_t at) {
    return (struct position){at, (at + plan->reach * plan->pixels) % plan->pixels};
}

INLINE void move_on(const struct shifted_plan *plan, struct position *p) {
    p->at += GROUP, p->pixel += plan->advance;
    if (p->pixel >= plan->pixels) p->pixel -= plan->pixels;
}

/* The lanes of a group that lie in the tensor. */
INLINE uint64_t lanes_inside(struct shape shape, const struct shifted_plan *plan, int64_t at) {
    if (!shape.checks) return UINT64_MAX;
    return first_bytes((int)max(min(plan->size - at, GROUP), 0)) & ~first_bytes((int)min(max(-at, 0), GROUP));
}

INLINE const uint8_t *first_bits(const struct shifted_plan *plan, struct position p) {
    return plan->bits + (p.pixel & 7) * (plan->line_count + plan->tap_count) * plan->length + (p.pixel >> 3);
}

INLINE vmask mask_at(const uint8_t *bits, int u) {
    vmask lanes;
    __asm__("kmovw %1, %0" : "=k"(lanes) : "m"(*(const uint8_t (*)[2])(bits + 2 * u)));
    return lanes;
}

INLINE bool is_centre(struct shape shape, int64_t i) { return shape.side && !i; }

INLINE int tap_offset(struct shape shape, const struct shifted_plan *plan, int64_t i) {
    return (int)(!shape.side ? plan->offsets[plan->line_count + i] : i % 2 ? -(i + 1) / 2 : i / 2);
}

INLINE vf read_lanes(struct shape shape, int type, const void *from, int u, vmask lanes) {
    from = element(from, u * VL, type);
    return shape.checks ? load_some(type, from, lanes) : (vf)load_lanes(from, type, VL);
}

INLINE vf divisors(const struct shifted_plan *plan, struct position p, int u) {
    return to_float(load_lanes(plan->numbers + p.pixel + u * VL, U8, VL));
}

INLINE void join_lines(struct shape shape, const struct shifted_plan *plan, const void *source, struct position p,
                       vf columns[TOGETHER], vf probe[TOGETHER]) {
    const int type = shape.op == MEAN_BACKWARD ? F32 : shape.type;
    const uint64_t inside = lanes_inside(shape, plan, p.at);
    const uint8_t *bits = first_bits(plan, p);
    source = element(source, p.at, type);
    EACH_OF_FOUR(u) {
        columns[u] = shape.side ? held(read_lanes(shape, type, source, u, ALL_LANES)) : start_of(shape.op);
        if (shape.op == MAX && shape.side && u % 2) probe[u - 1] += columns[u] * columns[u - 1];
    }
    EACH_LINE (i) {
        bits = (const uint8_t *)opaque(i ? bits + plan->length : bits);
        if (is_centre(shape, i)) continue;
        const char *from = opaque(element(source, plan->offsets[i], type));
        vf x[TOGETHER];
        EACH_OF_FOUR(u) {
            const vmask lanes = mask_at(bits, u) & (vmask)(inside >> u * VL);
            x[u] = read_lanes(shape, type, from, u, lanes);
            if (shape.op == MAX) x[u] = held(x[u]);
            columns[u] = join(shape.op, shape.checks, columns[u], lanes, x[u]);
            if (shape.op == MAX && u % 2) probe[u] += x[u] * x[u - 1];
        }
    }
}

/* `columns` start a vector before the group, and end a vector after it. */
INLINE void join_taps(struct shape shape, const struct shifted_plan *plan, struct position p,
                      const vf columns[TOGETHER + 2], vf value[TOGETHER]) {
    const uint8_t *bits = first_bits(plan, p) + plan->line_count * plan->length;
    EACH_OF_FOUR(u) value[u] = shape.side ? columns[u + 1] : start_of(shape.op);
    EACH_TAP(i) {
        bits = (const uint8_t *)opaque(i ? bits + plan->length : bits);
        if (is_centre(shape, i)) continue;
        const int offset = tap_offset(shape, plan, i);
        const vi picks = lane_numbers() + (offset < 0 ? offset + VL : offset);
#define JOIN_FROM(pair) \
    EACH_OF_FOUR(u) \
    value[u] = join(shape.op, shape.checks, value[u], mask_at(bits, u), pick((pair)[u], (pair)[u + 1], picks))
        if (offset < 0) JOIN_FROM(columns);
        else JOIN_FROM(columns + 1);
    }
    if (shape.op == MEAN) EACH_OF_FOUR(u) value[u] /= divisors(plan, p, u);
}

/* Each element gets the gradients of the windows that it won. */
INLINE void claim(struct shape shape, const struct shifted_plan *plan, const struct job *job, struct position p,
                  vf value[TOGETHER]) {
    const uint8_t *const bits = first_bits(plan, p), *const tap_bits = bits + plan->line_count * plan->length;
    const vi codes = vi_load(plan->numbers + p.pixel);
    EACH_OF_FOUR(u) value[u] = (vf){0};
    _Pragma("GCC unroll 1") for (int64_t l = 0; l < plan->line_count; l++) {
        uint64_t in_line, in_row;
        memcpy(&in_line, bits + l * plan->length, sizeof in_line);
        in_line &= lanes_inside(shape, plan, p.at);
        const int64_t line = (int64_t)opaque((const void *)(p.at + plan->offsets[l]));
        EACH_TAP(i) {
            const int64_t at = line + tap_offset(shape, plan, i);
            memcpy(&in_row, tap_bits + i * plan->length, sizeof in_row);
            const __mmask64 exist = is_centre(shape, i) ? in_line : in_line & in_row;
            const void *record = element(job->record, at, U8);
            const __mmask64 won = _mm512_mask_cmpeq_epi8_mask(
                exist, M(codes), shape.checks ? _mm512_maskz_loadu_epi8(exist, record) : M(vi_load(record)));
            const vmask parts[] = {won, _kshiftri_mask64(won, 16), _kshiftri_mask64(won, 32),
                                   _kshiftri_mask64(won, 48)};
            EACH_OF_FOUR(u)
            value[u] = add_where(value[u], parts[u],
                                 read_lanes(shape, shape.type, element(job->source, at, shape.type), u, parts[u]));
        }
    }
}

INLINE void write_group(struct shape shape, const struct shifted_plan *plan, void *target, int64_t at,
                        const vf value[TOGETHER]) {
    char *const to = element(target, at, shape.type);
    if (shape.checks) {
        EACH_OF_FOUR(u)
        store_some(shape.type, element(to, u * VL, shape.type), lanes_inside(shape, plan, at) >> u * VL, value[u]);
    } else if (shape.type == F32 && plan->stream) {
        EACH_OF_FOUR(u) stream_vector(element(to, u * VL, F32), (vi)value[u]);
    } else {
        UNROLLED (int line = 0; line < size_of(shape.type); line++) prefetch(to, AHEAD + 64 * line);
        EACH_OF_FOUR(u) store_lanes(element(to, u * VL, shape.type), (vi)value[u], shape.type, VL);
    }
}

/* What each window gives to its taps. */
INLINE void find_shares(struct shape shape, const struct shifted_plan *plan, const void *source, int64_t first,
                        int64_t end, float *shares) {
    for (struct position p = position_at(plan, first); p.at < end; move_on(plan, &p), shares += GROUP) {
        const uint64_t inside = lanes_inside(shape, plan, p.at);
        EACH_OF_FOUR(u)
        vf_store(shares + u * VL,
                 read_lanes(shape, shape.type, element(source, p.at, shape.type), u, inside >> u * VL) /
                     divisors(plan, p, u));
    }
}

/* Returns whether it may have dropped NaN. */
INLINE bool pool_groups(struct shape shape, const struct job *shared, float *scratch, int64_t first, int64_t end) {
    const struct job job = *shared; /* locals, so that stores cannot be thought to change them */
    struct shifted_plan copy = *job.plan, *plan = &copy;
    plan->stream &= (uintptr_t)job.target % 64 == 0;
    const void *source = job.source;
    const char *soon = element(source, plan->reach + (shape.op == MEAN_BACKWARD) * plan->tile, shape.type);
    if (shape.op == MEAN_BACKWARD) {
        find_shares(shape, plan, source, first - plan->reach, end + plan->reach, scratch);
        source = element(scratch, plan->reach - first, F32);
    }
    struct position p = position_at(plan, first), leading = position_at(plan, first + VL - GROUP);
    vf columns[TOGETHER + 2], value[TOGETHER], probe[TOGETHER] = {0};
    if (shape.op != MAX_BACKWARD) join_lines(shape, plan, source, leading, columns + 2, probe);
    for (; p.at < end; move_on(plan, &p)) {
        UNROLLED (int line = 0; line < size_of(shape.type); line++)
            prefetch(element(soon, p.at, shape.type), AHEAD + 64 * line);
        if (shape.op == MAX_BACKWARD) {
            claim(shape, plan, &job, p, value);
        } else {
            columns[0] = columns[TOGETHER], columns[1] = columns[TOGETHER + 1];
            move_on(plan, &leading), join_lines(shape, plan, source, leading, columns + 2, probe);
            join_taps(shape, plan, p, columns, value);
        }
        write_group(shape, plan, job.target, p.at, value);
    }
    return holds_nan(probe);
}

#define POOL(type, op, side, checks) pool_groups((struct shape){type, op, side, checks}, job, scratch, first, end)
#define POOL_TYPE(op, checks) \
    (job->plan->type == F32    ? POOL(F32, op, 0, checks) \
     : job->plan->type == BF16 ? POOL(BF16, op, 0, checks) \
                               : POOL(F16, op, 0, checks))
#define GROUPS_FUNCTION(name, op) \
    static bool name(const struct job *job, float *scratch, int64_t first, int64_t end, bool checks) { \
        const int side = job->plan->type == F32 ? job->plan->side : 0; \
        if (first == end) return false; \
        if (checks) return POOL_TYPE(op, true); \
        return side == 3 ? POOL(F32, op, 3, false) : side == 5 ? POOL(F32, op, 5, false) : POOL_TYPE(op, false); \
    }
GROUPS_FUNCTION(maxima, MAX)
GROUPS_FUNCTION(means, MEAN)
GROUPS_FUNCTION(max_gradients, MAX_BACKWARD)
GROUPS_FUNCTION(mean_gradients, MEAN_BACKWARD)

static void pool_tile(const void *context, void *scratch, int64_t task) {
    static bool (*const loops[])(const struct job *, float *, int64_t, int64_t, bool) = {
        [MAX] = maxima, [MEAN] = means, [MAX_BACKWARD] = max_gradients, [MEAN_BACKWARD] = mean_gradients};
    const struct job *job = context;
    const struct shifted_plan *plan = job->plan;
    const int64_t first = task * plan->tile, end = min(first + plan->tile, plan->size);
    const int64_t low = min(max(first, plan->reach), end),
                  high = max(min(end, (plan->size - plan->reach) & -GROUP), low);
    loops[plan->op](job, scratch, first, low, true);
    loops[plan->op](job, scratch, loops[plan->op](job, scratch, low, high, false) ? low : high, end, true);
}

KERNEL(shifted) {
    const struct job job = {plan, (void *)args[0], (void *)args[1], (void *)args[2]};
    const size_t shares = plan->op == MEAN_BACKWARD ? 4 * (plan->tile + 2 * plan->reach) : 0;
    return parallel(threads, (struct work){pool_tile, &job, ceil_div(plan->size, plan->tile), shares, 0});
}
#endif
