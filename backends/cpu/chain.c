#include "chain.h"

#include "eltwise.h"

struct pass {
    const int32_t *in, *operand;
    int32_t *out;
    bool stream;
};

INLINE vi apply(int kind, int algorithm, vi lanes, const int32_t *operand, const vf p[3]) {
    const bool reads = kind == ELTWISE_GRADIENT || kind == PRELU_GRADIENT || kind == ADD || kind == MULTIPLY;
    const vf v = (vf)lanes, x = reads ? vf_load(operand) : v, zero = {0};
    switch (kind) {
    case ELTWISE: return (vi)eltwise(algorithm, v, p[0], p[1]);
    case ELTWISE_GRADIENT: return (vi)eltwise_gradient(algorithm, v, x, p[0], p[1]);
    case AFFINE: return (vi)((v - p[0]) * p[1] + p[2]);
    case DEQUANTISE: return (vi)((to_float(lanes) - p[0]) * p[1] + p[2]);
    case QUANTISE: return quantise_narrow(v / p[0], __builtin_convertvector(p[1], vi));
    case INTEGER_RELU: return vi_select(vi_less(lanes, (vi){0}), to_integer(to_float(lanes) * p[0]), lanes);
    case PRELU:
    case PRELU_GRADIENT: return (vi)vf_select(vf_less(zero, x), v, v * p[0]);
    case ADD: return (vi)(v + (x - p[0]) * p[1]);
    case MULTIPLY: return (vi)(v * x);
    default: return (vi)vf_select(vf_less(p[0], v), vf_splat(1), vf_splat(-1));
    }
}

INLINE void apply_span(int kind, int algorithm, struct pass pass, int64_t first, int64_t end, int64_t step,
                       const vf p[3]) {
    const bool is_long = kind == ELTWISE && (algorithm == TANH || algorithm == ELU || algorithm == SOFT_RELU ||
                                             algorithm == LOGISTIC || algorithm == EXP || algorithm >= SWISH);
    for (; is_long && first + 4 * VL <= end; first += 4 * VL) { /* one vector's steps would wait on each other */
        vi v[4];
        UNROLLED (int u = 0; u < 4; u++) v[u] = apply(kind, algorithm, vi_load(pass.in + first + u * VL), NULL, p);
        UNROLLED (int line = 0; line < 4 * VL; line += LINE) prefetch(pass.in + first + line, 2048);
        if (pass.stream)
            UNROLLED (int u = 0; u < 4; u++) stream_vector(pass.out + first + u * VL, v[u]);
        else
            UNROLLED (int u = 0; u < 4; u++) vi_store(pass.out + first + u * VL, v[u]);
    }
    const bool is_short = kind == AFFINE || kind == PRELU || kind == ADD || kind == MULTIPLY;
    for (; is_short && !pass.stream && first + 3 * step < end; first += 4 * step) /* or its branches would bound it */
        UNROLLED (int u = 0; u < 4; u++) {
            const int64_t i = first + u * step;
            vi_store(pass.out + i, apply(kind, algorithm, vi_load(pass.in + i), pass.operand + i, p));
        }
    for (int64_t i = first; i < end; i += step)
        put_lanes(pass.out + i, apply(kind, algorithm, vi_load(pass.in + i), pass.operand + i, p), false, pass.stream);
}

/* Each row has its own parameters. A vector may hold the end of one and the start of the next. */
INLINE void apply_by_rows(int kind, struct pass pass, struct piece piece, const float *const vectors[3], vf p[3]) {
    for (int64_t row = 0, i = 0, end = piece.pitch; row < piece.pixels; row++, end += piece.pitch) {
        UNROLLED (int k = 0; k < 3; k++) p[k] = vectors[k] ? vf_splat(vectors[k][row]) : p[k];
        apply_span(kind, 0, pass, i, end & -VL, VL, p), i = end & -VL;
        if (i == end) continue;
        const vmask earlier = first_lanes((int)(end - i));
        const int64_t next = min(row + 1, piece.pixels - 1);
        UNROLLED (int k = 0; k < 3; k++)
            p[k] = vectors[k] ? vf_select(earlier, p[k], vf_splat(vectors[k][next])) : p[k];
        apply_span(kind, 0, pass, i, i + 1, VL, p), i += VL;
    }
}

/* Likewise, where a vector holds whole rows: each lane picks its own. */
INLINE void apply_by_lanes(int kind, struct pass pass, struct piece piece, const float *const vectors[3], vf p[3]) {
    const int pitch = (int)piece.pitch, inverse = 4095 / pitch + 1, rows = VL / pitch, advance = VL % pitch;
    for (int i = 0, row = 0, phase = 0; row < piece.pixels; i += VL) {
        const vi owners = (lane_numbers() + phase) * inverse >> 12;
        const int bytes = 4 * (int)min(VL, piece.pixels - row);
        UNROLLED (int k = 0; k < 3; k++)
            p[k] = vectors[k] ? (vf)vi_permute(load_bytes(vectors[k] + row, bytes), owners) : p[k];
        apply_span(kind, 0, pass, i, i + 1, VL, p);
        row += rows, phase += advance;
        if (phase >= pitch) row++, phase -= pitch;
    }
}

/* Pixels that adjoin, though they are not whole vectors. */
INLINE void apply_periodically(int kind, struct pass pass, struct piece piece, const float *const vectors[3], vf p[3]) {
    const int64_t period = piece.pitch, end = piece.pixels * period, advance = VL % period;
    float tables[3][MOST_DENSE + VL];
    UNROLLED (int k = 0; k < 3; k++)
        if (vectors[k]) repeat_channels(tables[k], vectors[k], period);
    for (int64_t i = 0, phase = 0; i < end; i += VL) {
        UNROLLED (int k = 0; k < 3; k++) p[k] = vectors[k] ? vf_load(tables[k] + phase) : p[k];
        if (!advance) return apply_span(kind, 0, pass, 0, end, VL, p);
        apply_span(kind, 0, pass, i, i + 1, VL, p);
        phase = phase + advance < period ? phase + advance : phase + advance - period;
    }
}

INLINE void apply_at(int kind, struct pass pass, int64_t i, const vf p[3]) {
    put_lanes(pass.out + i, apply(kind, 0, vi_load(pass.in + i), pass.operand + i, p), false, pass.stream);
}

/* The first `wide` lanes of each pixel. Parameters that are the same for all come from a table that never moves on. */
INLINE void apply_across(int kind, struct pass pass, struct piece piece, int64_t wide, const float *const vectors[3],
                         const vf same[3]) {
    const int64_t end = piece.pixels * piece.pitch;
    vf tables[3][2], p[2][3];
    const float *first[3];
    int64_t moves[3];
    UNROLLED (int k = 0; k < 3; k++) {
        tables[k][0] = tables[k][1] = same[k];
        first[k] = vectors[k] ? vectors[k] : (const float *)tables[k], moves[k] = vectors[k] ? -1 : 0;
    }
    if (wide == 2 * VL) {
        UNROLLED (int k = 0; k < 3; k++) p[0][k] = vf_load(first[k]), p[1][k] = vf_load(first[k] + VL);
        for (int64_t row = 0; row < end; row += piece.pitch)
            apply_at(kind, pass, row, p[0]), apply_at(kind, pass, row + VL, p[1]);
        return;
    }
    for (int64_t row = 0; row < end; row += piece.pitch)
        for (int64_t i = 0; i < wide; i += 2 * VL)
            UNROLLED (int u = 0; u < 2; u++) {
                if (u && i + VL == wide) break;
                UNROLLED (int k = 0; k < 3; k++) p[u][k] = vf_load(first[k] + (i & moves[k]) + u * VL);
                apply_at(kind, pass, row + i + u * VL, p[u]);
            }
}

INLINE void run_step(int kind, int algorithm, const struct step *step, const struct chain_run *run, struct pass pass) {
    const struct piece piece = run->piece;
    const int64_t end = piece.pixels * piece.pitch;
    const float *vectors[3];
    vf p[3];
    UNROLLED (int k = 0; k < 3; k++) {
        const struct parameter *parameter = &step->parameters[k];
        const int64_t first = piece.image * parameter->image_step + (run->planar ? piece.pixel : piece.channel);
        vectors[k] = parameter->arg && !parameter->single ? (const float *)run->args[parameter->arg] + first : NULL;
        p[k] = vf_splat(parameter->single ? *(const float *)run->args[parameter->arg] : parameter->value);
    }
    if (kind == ELTWISE || kind == ELTWISE_GRADIENT || !(vectors[0] || vectors[1] || vectors[2])) {
        apply_span(kind, algorithm, pass, 0, end, VL, p);
    } else if (run->planar && piece.pitch < VL) {
        apply_by_lanes(kind, pass, piece, vectors, p);
    } else if (run->planar) {
        apply_by_rows(kind, pass, piece, vectors, p);
    } else if (piece.pitch % VL) {
        apply_periodically(kind, pass, piece, vectors, p);
    } else {
        /* Whole vectors of a wide row go in memory order. The others go down the rows, with their parameters held. */
        const int64_t wide = piece.pitch > VL ? piece.channels / VL * VL : 0;
        if (wide) apply_across(kind, pass, piece, wide, vectors, p);
        if (wide == piece.channels) return;
        UNROLLED (int k = 0; k < 3; k++)
            p[k] = vectors[k] ? (vf)load_bytes(vectors[k] + wide, 4 * (int)(piece.channels - wide)) : p[k];
        apply_span(kind, algorithm, pass, wide, end, piece.pitch, p);
    }
}

#define ALGORITHM(name) \
    case name: \
        if (step->kind == ELTWISE) run_step(ELTWISE, name, step, run, pass); \
        else run_step(ELTWISE_GRADIENT, name, step, run, pass); \
        return;
#define KIND(name) \
    case name: run_step(name, 0, step, run, pass); return;

static void dispatch(const struct step *step, const struct chain_run *run, struct pass pass) {
    switch (step->kind) {
        KIND(AFFINE)
        KIND(DEQUANTISE)
        KIND(QUANTISE)
        KIND(INTEGER_RELU)
        KIND(PRELU)
        KIND(PRELU_GRADIENT)
        KIND(ADD)
        KIND(MULTIPLY)
        KIND(THRESHOLD)
    }
    switch (step->algorithm) {
        ALGORITHM(RELU)
        ALGORITHM(TANH)
        ALGORITHM(ELU)
        ALGORITHM(SQUARE)
        ALGORITHM(ABS)
        ALGORITHM(SQRT)
        ALGORITHM(LINEAR)
        ALGORITHM(BOUNDED_RELU)
        ALGORITHM(SOFT_RELU)
        ALGORITHM(LOGISTIC)
        ALGORITHM(CLAMP)
        ALGORITHM(EXP)
        ALGORITHM(NOT)
        ALGORITHM(HARDSWISH)
        ALGORITHM(HARDSIGMOID)
        ALGORITHM(SWISH)
        ALGORITHM(GELU)
    }
}

static const int32_t *read_operand(const struct step *step, const struct chain_run *run) {
    const void *data = (const void *)run->args[step->operand];
    const int32_t *in_place = as_lanes(&step->image, data, &run->piece);
    if (in_place) return in_place;
    read_pixels(run->operand, &run->piece, &step->image, data);
    for (int64_t i = 0; !is_float(step->image.type) && i < run->piece.pixels * run->piece.pitch; i += VL)
        vf_store(run->operand + i, to_float(vi_load(run->operand + i)));
    return run->operand;
}

void run_chain(const struct chain *chain, const struct chain_run *run) {
    for (int64_t i = 0; i < chain->count; i++) {
        const struct step *step = &chain->steps[i];
        const bool last = i == chain->count - 1;
        dispatch(step, run,
                 (struct pass){i ? run->lanes : run->in, step->operand ? read_operand(step, run) : run->lanes,
                               last ? run->out : run->lanes, last && run->stream});
    }
}
