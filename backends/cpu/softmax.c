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
#define AT(place, u, i) (place.base + (first + u) * place.set + (i) * place.step)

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

INLINE void forward(bool across, const struct job *job, const struct piece *piece, int32_t *lanes) {
    const struct image *image = &job->plan->image;
    const bool direct = image->type == F32 && (image->block == image->channels || (across && image->block == VL)) &&
                        piece->channels == piece->pitch;
    const int64_t offset = image_offset(image, piece->image, piece->channel, piece->pixel), vectors = piece->pitch / VL;
    const struct place staged = {lanes, across ? piece->pitch : VL, across ? VL : piece->pitch};
    struct place in = staged, out = staged;
    if (direct) {
        in = out = (struct place){element((void *)job->args[0], offset, F32), across ? image->block : VL,
                                  across ? VL : image->block};
        if (image->block < image->channels) in.step = out.step = image->pixels * VL;
        out.base = element((void *)job->args[2], offset, F32);
    } else {
        read_pixels(lanes, piece, image, (void *)job->args[0]);
    }
    for (int64_t row = 1; across && piece->channels < piece->pitch && row <= piece->pixels; row++) {
        int32_t *last = lanes + row * piece->pitch - VL;
        vf_store(last, vf_select(first_lanes((int)(piece->channels % VL)), vf_load(last), vf_splat(-INFINITY)));
    }
    const bool whole_lines =
        out.step == VL || piece->channels == image->block || ((uintptr_t)out.base / 4 | out.step) % LINE == 0;
    const bool stream = direct && image->stream && whole_lines && ((uintptr_t)out.base / 4 | image->block) % VL == 0;
    struct prefetcher next = after_piece(image, (void *)job->args[0], piece);
    const int64_t sets = across ? piece->pixels : vectors, count = across ? vectors : piece->pixels;
    int64_t first = 0;
    for (; first + 4 <= sets; first += 4) normalise(4, across, first, count, in, staged, out, stream, &next);
    for (; first + 2 <= sets; first += 2) normalise(2, across, first, count, in, staged, out, stream, &next);
    if (first < sets) normalise(1, across, first, count, in, staged, out, stream, &next);
    if (!direct) write_pixels((void *)job->args[2], image, piece, lanes, true);
}

INLINE void find_gradient(bool across, int32_t *y, const int32_t *dy, int64_t count, int64_t step, int rest) {
    vf total = {0};
    for (int64_t i = 0; i < count; i++)
        total += vf_where(first_lanes(i == count - 1 ? rest : VL), vf_load(y + i * step) * vf_load(dy + i * step));
    if (across) total = sum_lanes(total);
    for (int64_t i = 0; i < count * step; i += step) vf_store(y + i, vf_load(y + i) * (vf_load(dy + i) - total));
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
    int32_t *x = scratch, *dy = (int32_t *)((char *)scratch + job->piece_bytes);
    if (!plan->backward) {
        plan->along_channels ? forward(true, job, &piece, x) : forward(false, job, &piece, x);
        return;
    }
    read_pixels(x, &piece, image, (void *)job->args[0]);
    read_pixels(dy, &piece, image, (void *)job->args[1]);
    const int rest = (int)(piece.channels - piece.pitch + VL);
    for (int64_t i = 0; plan->along_channels && i < piece.pixels * piece.pitch; i += piece.pitch)
        find_gradient(true, x + i, dy + i, piece.pitch / VL, VL, rest);
    for (int64_t i = 0; !plan->along_channels && i < piece.pitch; i += VL)
        find_gradient(false, x + i, dy + i, piece.pixels, piece.pitch, VL);
    write_pixels((void *)job->args[2], image, &piece, x, true);
}

KERNEL(softmax) {
    const struct job job = {plan, args, round_up(4 * plan->tile_pixels * round_up(plan->tile_channels, VL), 64)};
    const int64_t tasks = plan->images * ceil_div(plan->image.pixels, plan->tile_pixels) *
                          ceil_div(plan->image.channels, plan->tile_channels);
    return parallel(threads, (struct work){run_piece, &job, tasks, (1 + plan->backward) * job.piece_bytes, 0});
}
