/* A chain over a whole tensor: stored, or summed by channel. */
#include "chain.h"
#include "spare.h"

struct job {
    const struct pointwise_plan *plan;
    const struct channel_sums_plan *sums;
    const uintptr_t *args;
    int64_t pixel_tiles, channel_tiles;
    size_t piece_bytes;
    double *splits;      /* their sums, and then their counts of values */
    int64_t split_pitch; /* of each row of sums: whole vectors */
};

INLINE int64_t pitch_of(const struct pointwise_plan *plan, int64_t channels) {
    return plan->dense ? channels : round_up(channels, VL);
}

static struct job make_job(const struct pointwise_plan *plan, const uintptr_t *args) {
    return (struct job){plan,
                        NULL,
                        args,
                        ceil_div(plan->src.pixels, plan->tile_pixels),
                        ceil_div(plan->src.channels, plan->tile_channels),
                        round_up(4 * plan->tile_pixels * pitch_of(plan, plan->tile_channels), 64),
                        NULL,
                        0};
}

/* Read a piece, unless it can be used where it lies. */
static struct chain_run start(const struct job *job, char *scratch, int64_t image, int64_t pixel_tile,
                              int64_t channel_tile) {
    const struct pointwise_plan *plan = job->plan;
    struct piece piece = {
        .image = image, .pixel = pixel_tile * plan->tile_pixels, .channel = channel_tile * plan->tile_channels};
    piece.pixels = min(plan->tile_pixels, plan->src.pixels - piece.pixel);
    piece.channels = min(plan->tile_channels, plan->src.channels - piece.channel),
    piece.pitch = pitch_of(plan, piece.channels);
    int32_t *lanes = (int32_t *)scratch;
    const int32_t *in = as_lanes(&plan->src, (void *)job->args[0], &piece);
    if (!in) read_pixels(lanes, &piece, &plan->src, (void *)job->args[0]);
    int32_t *operand = (int32_t *)(scratch + job->piece_bytes);
    return (struct chain_run){job->args, piece, plan->planar, in ? in : lanes, lanes, lanes, operand, false};
}

static void map_piece(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct pointwise_plan *plan = job->plan;
    int64_t pixel_tile, channel_tile; /* in memory order */
    if (plan->dst.block < plan->dst.channels)
        pixel_tile = next_digit(&task, job->pixel_tiles), channel_tile = next_digit(&task, job->channel_tiles);
    else channel_tile = next_digit(&task, job->channel_tiles), pixel_tile = next_digit(&task, job->pixel_tiles);
    struct chain_run run = start(job, scratch, task, pixel_tile, channel_tile);
    const bool ends_padded =
        run.piece.channel + run.piece.channels == plan->dst.channels && plan->dst.channels % plan->dst.block;
    int32_t *out = ends_padded ? NULL : as_lanes(&plan->dst, (void *)job->args[1], &run.piece);
    if (out) run.out = out, run.stream = plan->dst.stream && out != run.in && (uintptr_t)out % (4 * VL) == 0;
    run_chain(&plan->chain, &run);
    if (!out) write_pixels((void *)job->args[1], &plan->dst, &run.piece, run.lanes, plan->floats);
}

KERNEL(pointwise) {
    const struct job job = make_job(plan, args);
    const size_t bytes = 2 * job.piece_bytes; /* zeroed, since stale lanes could be slow subnormals */
    return parallel(threads,
                    (struct work){map_piece, &job, plan->images * job.pixel_tiles * job.channel_tiles, bytes, bytes});
}

/* Over `count` vectors `step` apart, the last with only `rest` lanes: the sums of v - centre, and of that times w
 * or, without w, squared. */
INLINE void add_up(const int32_t *v, const int32_t *w, vf centre, int64_t count, int64_t step, int rest, vf sums[2]) {
    vf first[4] = {0}, second[4] = {0};
    int64_t i = 0;
    for (; i + 4 < count; i += 4)
        UNROLLED (int u = 0; u < 4; u++) {
            const vf x = vf_load(v + (i + u) * step) - centre;
            first[u] += x, second[u] += x * (w ? vf_load(w + (i + u) * step) : x);
        }
    for (; i < count; i++) {
        const vmask real = first_lanes(i == count - 1 ? rest : VL);
        const vf x = vf_where(real, vf_load(v + i * step) - centre);
        first[0] += x, second[0] += x * (w ? vf_where(real, vf_load(w + i * step)) : x);
    }
    sums[0] = first[0] + first[1] + (first[2] + first[3]), sums[1] = second[0] + second[1] + (second[2] + second[3]);
}

/* The mean, or 0 if that is not finite: taken from an infinity, it would turn the sum to NaN. */
INLINE vf centre_of(vf sum, int64_t values) { return vf_where(vf_equal(sum - sum, (vf){0}), sum / (float)values); }

/* How a piece's sums join each channel's. Deviations are taken from the piece's own mean and merged in f64 (Chan, Golub
 * and LeVeque), so that a large mean costs no accuracy. */
struct merging {
    bool deviations;
    double values, share, earlier_share, weight;
};

/* `lanes` channels, whose earlier sums are at `first` and `second`. */
INLINE void merge_sums(struct merging m, const vf sums[2], vf centres, double *first, double *second, int lanes) {
    UNROLLED (int half = 0; half < 2; half++) {
        const int at = half * VL / 2, bytes = 8 * (int)min(lanes - at, VL / 2);
        if (bytes <= 0) return;
        const vd sum = widen_half((vi)sums[0], half, true), centre = widen_half((vi)centres, half, true);
        vd firsts = {0}, seconds = {0}, more = widen_half((vi)sums[1], half, true);
        memcpy(&firsts, first + at, bytes), memcpy(&seconds, second + at, bytes);
        const vd gap = centre + sum * m.share - firsts * m.earlier_share;
        if (m.deviations) more += gap * gap * m.weight - sum * sum * m.share;
        firsts += sum + centre * m.values, seconds += more;
        memcpy(first + at, &firsts, bytes), memcpy(second + at, &seconds, bytes);
    }
}

/* A dense piece is summed in rows of whole vectors and whole pixels, whose lanes are then added by channel. */
static void sum_dense_piece(const struct piece *piece, struct merging merging, const int32_t *v, const int32_t *w,
                            double *first, double *second) {
    const int64_t channels = piece->channels, total = piece->pixels * channels;
    const int64_t period = channels * (VL / min(channels & -channels, VL));
    float centres[MOST_DENSE + VL], lanes[2][MOST_PERIOD + VL];
    memset(centres, 0, (channels + VL) * sizeof *centres);
    for (int passes = 1 + merging.deviations; passes--;) {
        for (int64_t i = 0, phase = 0; i < period + VL; i += VL, phase = (phase + VL) % channels) {
            const int64_t count = i < min(period, total) ? ceil_div(total - i, period) : 0;
            const int rest = (int)min(VL, total - i - (count - 1) * period);
            vf sums[2];
            if (w) add_up(v + i, w + i, vf_load(centres + phase), count, period, rest, sums);
            else add_up(v + i, NULL, vf_load(centres + phase), count, period, rest, sums);
            vf_store(lanes[0] + i, sums[0]), vf_store(lanes[1] + i, sums[1]);
        }
        float means[MOST_DENSE];
        for (int64_t c = 0; c < channels; c += VL) {
            vf sums[2] = {0};
            for (int64_t i = c; i < period; i += channels)
                sums[0] += vf_load(lanes[0] + i), sums[1] += vf_load(lanes[1] + i);
            if (passes) vf_store(means + c, centre_of(sums[0], piece->pixels));
            else merge_sums(merging, sums, vf_load(centres + c), first + c, second + c, (int)min(VL, channels - c));
        }
        if (passes) repeat_channels(centres, means, channels);
    }
}

/* The sums of each channel already cover `before` values. */
static void sum_piece(const struct chain_run *run, struct prefetcher next, const int32_t *v, const int32_t *w,
                      bool deviations, int64_t before, double *first, double *second) {
    const struct piece *piece = &run->piece;
    const bool planar = run->planar;
    const int64_t values = planar ? piece->channels : piece->pixels, count = planar ? ceil_div(values, VL) : values;
    const int64_t step = planar ? VL : piece->pitch, rest = planar ? values - (count - 1) * VL : VL;
    const struct merging merging = {deviations, (double)values, 1.0 / values, before ? 1.0 / before : 0,
                                    (double)before * values / (before + values)};
    if (piece->pitch % VL) return sum_dense_piece(piece, merging, v, w, first, second);
    for (int64_t c = 0, channels = planar ? piece->pixels : piece->channels; c < channels; c += VL) {
        const int lanes = (int)min(VL, channels - c);
        vf centres = {0}, totals[2] = {0};
        if (!planar) prefetch_lines(&next, ceil_div(count * VL, LINE)); /* columns are not the order of memory */
        for (int k = 0; k < (planar ? lanes : 1); k++) {                /* each plane gives one lane */
            const int64_t at = planar ? (c + k) * piece->pitch : c;
            vf centre = {0}, sums[2];
            if (w) add_up(v + at, w + at, centre, count, step, (int)rest, sums);
            else add_up(v + at, NULL, centre, count, step, (int)rest, sums);
            if (deviations) {
                centre = centre_of(planar ? sum_lanes(sums[0]) : sums[0], values);
                add_up(v + at, NULL, centre, count, step, (int)rest, sums);
            }
            const vmask done = first_lanes(k);
            UNROLLED (int i = 0; i < 2; i++)
                totals[i] = planar ? vf_select(done, totals[i], sum_lanes(sums[i])) : sums[i];
            centres = vf_select(done, centres, centre);
        }
        if (lanes == VL) merge_sums(merging, totals, centres, first + c, second + c, VL);
        else merge_sums(merging, totals, centres, first + c, second + c, lanes);
    }
}

INLINE int64_t summed_channels(const struct channel_sums_plan *plan) {
    return plan->values.planar ? plan->values.src.pixels : plan->values.src.channels;
}

/* One split of the pieces that hold some channels. */
static void sum_channels(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct channel_sums_plan *plan = job->sums;
    const bool planar = plan->values.planar;
    const int64_t channels = summed_channels(plan), size = job->split_pitch;
    const int64_t along = planar ? job->channel_tiles : job->pixel_tiles,
                  results = plan->per_image ? plan->values.images : 1;
    const int64_t tile = next_digit(&task, planar ? job->pixel_tiles : job->channel_tiles),
                  result = next_digit(&task, results), split = task;
    const int64_t pieces = along * (plan->per_image ? 1 : plan->values.images);
    double *sums = job->splits + 2 * split * size + result * channels;
    int32_t *factor = (int32_t *)((char *)scratch + 2 * job->piece_bytes),
            *zeros = (int32_t *)((char *)scratch + 3 * job->piece_bytes);
    int64_t before = 0;
    for (int64_t i = pieces * split / plan->splits; i < pieces * (split + 1) / plan->splits; i++) {
        struct chain_run run =
            start(job, scratch, result + i / along, planar ? tile : i % along, planar ? i % along : tile);
        run_chain(&plan->values.chain, &run);
        const int32_t *values = plan->values.chain.count ? run.lanes : run.in;
        run.in = zeros, run.lanes = run.out = factor;
        run_chain(&plan->factor, &run);
        double *first = sums + (planar ? run.piece.pixel : run.piece.channel);
        sum_piece(&run, after_pixels(&plan->values.src, (void *)job->args[0], &run.piece), values,
                  plan->second == PRODUCTS ? factor : NULL, plan->second == SQUARED_DEVIATIONS, before, first,
                  first + size);
        before += planar ? run.piece.channels : run.piece.pixels;
    }
    if (!tile && !result) job->splits[2 * plan->splits * size + split] = before;
}

/* Into the first, as pieces are merged. */
static void merge_splits(const struct job *job) {
    const int64_t splits = job->sums->splits, size = job->split_pitch / (VL / 2);
    const double *counts = job->splits + 2 * splits * job->split_pitch;
    vd *const sums = (vd *)job->splits;
    double before = counts[0];
    for (int64_t split = 1; split < splits; before += counts[split++]) {
        const vd *more = sums + 2 * split * size;
        const double share = 1 / counts[split], earlier_share = 1 / before, weight = 1 / (share + earlier_share);
        for (int64_t i = 0; job->sums->second == SQUARED_DEVIATIONS && i < size; i++) {
            const vd gap = more[i] * share - sums[i] * earlier_share;
            sums[size + i] += gap * gap * weight;
        }
        for (int64_t i = 0; i < 2 * size; i++) sums[i] += more[i];
    }
}

static void write_sums(const struct job *job, int64_t size) {
    for (int k = 0; k < 2; k++) {
        const double *row = job->splits + k * job->split_pitch;
        if (job->args[1]) memcpy((double *)job->args[1] + k * size, row, size * sizeof *row);
        for (int64_t i = 0; job->sums->rounded[k] && i < size; i += VL)
            store_bytes((float *)job->args[job->sums->rounded[k]] + i, narrow_halves((const vd *)(row + i), true),
                        4 * (int)min(VL, size - i));
    }
}

KERNEL(channel_sums) {
    struct job job = make_job(&plan->values, args);
    const int64_t results = plan->per_image ? plan->values.images : 1, size = results * summed_channels(plan);
    job.sums = plan, job.split_pitch = round_up(size, VL);
    const size_t bytes = (2 * job.split_pitch + 1) * plan->splits * sizeof(double), scratch = 4 * job.piece_bytes;
    if (!(job.splits = borrow(SHARED, bytes, 1))) return 1;
    memset(job.splits, 0, bytes);
    const int64_t tasks = (plan->values.planar ? job.pixel_tiles : job.channel_tiles) * results * plan->splits;
    const int failed = parallel(threads, (struct work){sum_channels, &job, tasks, scratch, scratch});
    if (!failed) merge_splits(&job), write_sums(&job, size);
    give_back(SHARED, job.splits);
    return failed;
}
