/* Softmax along a piece's channels, or down its pixels. */
#include "image.h"
#include "simd/functions.h"

struct job {
    const struct softmax_plan *plan;
    const uintptr_t *args;
    size_t piece_bytes;
};

INLINE vf max_lanes(vf v) {
    UNROLLED (int half = VL / 2; half; half /= 2) v = vf_max(v, (vf)vi_permute((vi)v, lane_numbers() ^ half));
    return v;
}

/* Rows of lanes, in the tensor or in scratch. */
struct place {
    int32_t *base;
    int64_t set, step; /* from one softmax, or one vector of them, to the next; and along one */
};

#define EACH(u) UNROLLED (int u = 0; u < together; u++)
#define AT(place, u, i) ((place).base + (first + (u)) * (place).set + (i) * (place).step)

/* In the order of memory, for the streaming stores. */
INLINE void scale_out(int together, bool stream, int64_t first, int64_t count, struct place powers, struct place out,
                      const vf factor[4]) {
    if (out.step < out.set) {
        EACH (u)
            for (int64_t i = 0; i < count; i++)
                put_lanes(AT(out, u, i), (vi)(vf_load(AT(powers, u, i)) * factor[u]), false, stream);
    } else {
        for (int64_t i = 0; i < count; i++)
            EACH (u) put_lanes(AT(out, u, i), (vi)(vf_load(AT(powers, u, i)) * factor[u]), false, stream);
    }
}

/* `together` sets of `count` vectors. If `across`, a set's lanes are all one softmax. */
INLINE void normalise(int together, bool across, int64_t first, int64_t count, struct place in, struct place powers,
                      struct place out, bool stream, struct prefetcher *next) {
    vf top[4], total[4] = {0};
    EACH (u) top[u] = vf_load(AT(in, u, 0));
    for (int64_t i = 1; i < count; i++)
        EACH (u) top[u] = vf_max(vf_load(AT(in, u, i)), top[u]);
    if (across)
        EACH (u) top[u] = max_lanes(top[u]);
    for (int64_t i = 0; i < count;) { /* in batches, so that a long sum stays accurate */
        vf sum[4] = {0}, power[4];
        for (const int64_t end = min(i + 64, count); i < end; i++) {
            prefetch_lines(next, ceil_div(together * VL, LINE));
            EACH (u) power[u] = vf_exp_negative(vf_load(AT(in, u, i)) - top[u]);
            EACH (u) vf_store(AT(powers, u, i), power[u]), sum[u] += power[u];
        }
        EACH (u) total[u] += sum[u];
    }
    EACH (u) total[u] = 1.0f / (across ? sum_lanes(total[u]) : total[u]);
    stream ? scale_out(together, true, first, count, powers, out, total)
           : scale_out(together, false, first, count, powers, out, total);
}

INLINE struct place in_scratch(bool across, const struct piece *piece, int32_t *lanes) {
    return (struct place){lanes, across ? piece->pitch : VL, across ? VL : piece->pitch};
}

/* Whether a piece's vectors lie whole in the tensor. The last of a pixel may be `ragged`, unless padding follows. */
INLINE bool is_direct(bool across, bool ragged, const struct image *image, const struct piece *piece) {
    const bool is_whole = piece->channels == piece->pitch;
    if (image->type != F32) return false;
    return image->block == image->channels ? is_whole || ragged : across && image->block == VL && is_whole;
}

INLINE struct place in_tensor(bool across, const struct image *image, const struct piece *piece, uintptr_t data) {
    int32_t *base = element((void *)data, image_offset(image, piece->image, piece->channel, piece->pixel), F32);
    if (!across) return (struct place){base, VL, image->block};
    return (struct place){base, image->block, image->block < image->channels ? image->pixels * VL : VL};
}

INLINE bool streams(const struct image *image, const struct piece *piece, struct place out) {
    const bool whole_lines =
        out.step == VL || piece->channels == image->block || ((uintptr_t)out.base / 4 | out.step) % LINE == 0;
    return image->stream && whole_lines && ((uintptr_t)out.base / 4 | image->block) % VL == 0;
}

INLINE void forward(bool across, const struct job *job, const struct piece *piece, int32_t *lanes) {
    const struct image *image = &job->plan->image;
    const bool direct = is_direct(across, false, image, piece);
    const int64_t vectors = piece->pitch / VL;
    const struct place staged = in_scratch(across, piece, lanes);
    const struct place in = direct ? in_tensor(across, image, piece, job->args[0]) : staged;
    const struct place out = direct ? in_tensor(across, image, piece, job->args[2]) : staged;
    if (!direct) read_pixels(lanes, piece, image, (void *)job->args[0]);
    for (int64_t row = 1; across && piece->channels < piece->pitch && row <= piece->pixels; row++) {
        int32_t *last = lanes + row * piece->pitch - VL;
        vf_store(last, vf_select(first_lanes((int)(piece->channels % VL)), vf_load(last), vf_splat(-INFINITY)));
    }
    const bool stream = direct && streams(image, piece, out);
    struct prefetcher next = after_piece(image, (void *)job->args[0], piece);
    const int64_t sets = across ? piece->pixels : vectors, count = across ? vectors : piece->pixels;
    int64_t first = 0;
    for (; first + 4 <= sets; first += 4) normalise(4, across, first, count, in, staged, out, stream, &next);
    for (; first + 2 <= sets; first += 2) normalise(2, across, first, count, in, staged, out, stream, &next);
    if (first < sets) normalise(1, across, first, count, in, staged, out, stream, &next);
    if (!direct) write_pixels((void *)job->args[2], image, piece, lanes, true);
}

/* The result, the gradient that comes in and the one that goes out. */
struct gradients {
    struct place y, in, out;
    struct prefetcher next[2];
    bool fetches, stream;
};

INLINE void store_gradient(const struct gradients *g, int64_t first, int64_t i, int lanes, vf total) {
    const vf y = (vf)load_bytes(AT(g->y, 0, i), 4 * lanes),
             v = y * ((vf)load_bytes(AT(g->in, 0, i), 4 * lanes) - total);
    lanes == VL ? put_lanes(AT(g->out, 0, i), (vi)v, false, g->stream)
                : store_bytes(AT(g->out, 0, i), (vi)v, 4 * lanes);
}

/* As `normalise`. The first `whole` vectors of a set are full, and the others have `rest` lanes. */
INLINE void find_gradient(int together, bool across, int64_t first, int64_t whole, int64_t count, int rest,
                          struct gradients *g) {
    vf total[4] = {0};
    for (int64_t i = 0; i < whole;) {
        vf sum[4] = {0};
        for (const int64_t end = min(i + 64, whole); i < end; i++) {
            UNROLLED (int k = 0; k < 2; k++)
                if (g->fetches) prefetch_lines(g->next + k, ceil_div(together * VL, LINE));
            EACH (u) sum[u] += vf_load(AT(g->y, u, i)) * vf_load(AT(g->in, u, i));
        }
        EACH (u) total[u] += sum[u];
    }
    for (int64_t i = whole; i < count; i++)
        EACH (u) total[u] += (vf)load_bytes(AT(g->y, u, i), 4 * rest) * (vf)load_bytes(AT(g->in, u, i), 4 * rest);
    const struct gradients own = *g;
    if (across) {
        EACH (u) {
            total[u] = sum_lanes(total[u]);
            for (int64_t i = 0; i < whole; i++) store_gradient(&own, first + u, i, VL, total[u]);
        }
    } else {
        for (int64_t i = 0; i < whole; i++)
            EACH (u) store_gradient(&own, first + u, i, VL, total[u]);
    }
    for (int64_t i = whole; i < count; i++)
        EACH (u) store_gradient(&own, first + u, i, rest, total[u]);
}

INLINE void backward(bool across, const struct job *job, const struct piece *piece, int32_t *const lanes[2]) {
    const struct image *image = &job->plan->image;
    const bool is_crowded = !across && image->block % 1024 == 0 && piece->pixels > 4; /* in a few cache sets */
    const bool direct = is_direct(across, true, image, piece) && !is_crowded;
    struct place places[3];
    struct gradients g;
    for (int k = 0; k < 3; k++)
        places[k] = direct ? in_tensor(across, image, piece, job->args[k]) : in_scratch(across, piece, lanes[k % 2]);
    for (int k = 0; k < 2; k++) {
        if (!direct) read_pixels(lanes[k], piece, image, (void *)job->args[k]);
        g.next[k] = after_piece(image, (void *)job->args[k], piece);
    }
    g.y = places[0], g.in = places[1], g.out = places[2], g.fetches = direct,
    g.stream = direct && streams(image, piece, g.out);
    const int rest = (int)(piece->channels % VL);
    const int64_t vectors = piece->channels / VL, sets = across ? piece->pixels : vectors;
    const int64_t whole = across ? vectors : piece->pixels, count = whole + (across && rest);
    int64_t first = 0;
    for (; first + 4 <= sets; first += 4) find_gradient(4, across, first, whole, count, rest, &g);
    for (; first + 2 <= sets; first += 2) find_gradient(2, across, first, whole, count, rest, &g);
    for (; first < sets + (!across && rest); first++)
        find_gradient(1, across, first, first < sets ? whole : 0, count, rest, &g);
    if (!direct) write_pixels((void *)job->args[2], image, piece, lanes[0], true);
}

static void run_piece(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct softmax_plan *plan = job->plan;
    const struct image *image = &plan->image;
    struct piece piece;
    piece.channel = next_digit(&task, ceil_div(image->channels, plan->tile_channels)) * plan->tile_channels;
    piece.pixel = next_digit(&task, ceil_div(image->pixels, plan->tile_pixels)) * plan->tile_pixels, piece.image = task;
    piece.channels = min(plan->tile_channels, image->channels - piece.channel),
    piece.pitch = round_up(piece.channels, VL);
    piece.pixels = min(plan->tile_pixels, image->pixels - piece.pixel);
    int32_t *const lanes[2] = {scratch, element(scratch, job->piece_bytes, U8)};
    if (plan->backward) plan->along_channels ? backward(true, job, &piece, lanes) : backward(false, job, &piece, lanes);
    else plan->along_channels ? forward(true, job, &piece, scratch) : forward(false, job, &piece, scratch);
}

KERNEL(softmax) {
    const struct job job = {plan, args, round_up(4 * plan->tile_pixels * round_up(plan->tile_channels, VL), 64)};
    const int64_t tasks = plan->images * ceil_div(plan->image.pixels, plan->tile_pixels) *
                          ceil_div(plan->image.channels, plan->tile_channels);
    return parallel(threads, (struct work){run_piece, &job, tasks, (1 + plan->backward) * job.piece_bytes, 0});
}
