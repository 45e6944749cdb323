/* The direct algorithm on paired.h's product. That is accurate only if its two factors are alike in size, so each chunk
 * of weights is first scaled to suit the source. Rows that are not of the usual size, or whose sums come out small
 * beside their terms, are multiplied in the plain way. So is a panel that its scales turn out not to suit. */
#include "paired.h"

#ifdef ISA_avx512
enum { SAMPLES = 32 };
enum {
    STRETCH = 6
}; /* chunks, after which the sums shed their a0 a1: those would swamp the last bits of a longer one */

struct scratch {
    float *weights, *partial, *pairs;
    struct row_place *rows, *chosen;
    struct row_state *states;
    float *usual; /* an estimate of the squares in a row */
};

/* The tile's rows, of which some take each chunk. */
struct rows_in_hand {
    const struct task *task;
    struct scratch s;
    int64_t count, plain;
};

static struct scratch carve(const struct convolution_plan *plan, struct arena *arena) {
    const int64_t rows = tile_size(&plan->patch);
    struct scratch s;
    s.weights = take(arena, 4 * plan->chunk_words * PANEL), s.partial = take(arena, 4 * rows * PANEL);
    s.rows = take(arena, rows * sizeof *s.rows), s.chosen = take(arena, rows * sizeof *s.chosen);
    s.states = take(arena, rows * sizeof *s.states), s.usual = take(arena, sizeof *s.usual);
    s.pairs = take(arena, 4 * rows * ceil_div(plan->phases->chunk_count, STRETCH));
    return s;
}

size_t paired_bytes(const struct convolution_plan *plan) {
    struct arena needed = {0};
    carve(plan, &needed);
    return needed.used;
}

/* From all over the source, or the results would depend on the tiles. 0 if sums of such a size could leave f32's range.
 */
static float estimate_squares(const struct task *task) {
    const struct patch *patch = &task->plan->patch;
    const int64_t vectors = patch->axes[N].source * patch->image.pixels * patch->image.channels / VL;
    vf sum = {0};
    for (uint32_t i = 0; i < SAMPLES; i++) { /* the golden ratio falls in step with no axis */
        const vf x = vf_load(
            element((const void *)task->args[0], (int64_t)(0x1p-32 * (i * 2654435769u) * (double)vectors) * VL, F32));
        sum += x * x;
    }
    const float squares = sum_lanes(sum)[0] / (SAMPLES * VL) * (float)task->plan->panel_words;
    return squares > 0x1p-80f && squares < 0x1p80f ? squares : 0;
}

INLINE bool reaches(const struct task *task, const struct chunk *chunk, const int64_t at[AXES]) {
    bool is_inside = true;
    UNROLLED (int axis = D; axis < AXES; axis++) {
        const int64_t cycle = task->tile.first[axis] + at[axis];
        is_inside &= cycle >= chunk->first[axis] && cycle < chunk->end[axis];
    }
    return is_inside;
}

INLINE void measure_segment(const float *a, int64_t length, vf pairs[TRIPLE], vf squares[TRIPLE]) {
    const uint64_t firsts = 0x249249249249;
    for (; length >= TRIPLE * VL; length -= TRIPLE * VL, a += TRIPLE * VL)
        UNROLLED (int v = 0; v < TRIPLE; v++) {
            const vf x = held(vf_load(a + v * VL));
            prefetch(a + v * VL, 2048);
            pairs[v] += x * (vf)_mm512_maskz_loadu_ps((vmask)(firsts >> v * VL), a + v * VL + 1), squares[v] += x * x;
        }
    UNROLLED (int v = 0; v < TRIPLE; v++) {
        if (length <= v * VL) break;
        const vf x = _mm512_maskz_loadu_ps((vmask)(first_bytes((int)length) >> v * VL), a + v * VL);
        prefetch(a + v * VL, 2048);
        const vmask starts = (firsts & first_bytes((int)length) >> (TRIPLE - 1)) >> v * VL;
        pairs[v] += x * (vf)_mm512_maskz_loadu_ps(starts, a + v * VL + 1), squares[v] += x * x;
    }
}

INLINE float signed_sum(const vf pairs[TRIPLE]) {
    vf sum = {0};
    UNROLLED (int v = 0; v < TRIPLE; v++) sum += vf_select((vmask)(0x041041041041 >> v * VL), -pairs[v], pairs[v]);
    return sum_lanes(sum)[0];
}

/* Where a chunk that ends a stretch has the rows' sums of a0 a1, since each last took such a chunk; or null. */
INLINE float *stretch_pairs(const struct task *task, const struct scratch *s, int64_t chunk) {
    const bool ends = chunk % STRETCH == STRETCH - 1 || chunk == task->plan->phases->chunk_count - 1;
    return ends ? s->pairs + chunk / STRETCH * box_size(&task->tile) : NULL;
}

static void measure_rows(const struct task *task, const struct scratch *s) {
    const struct phase *phase = task->plan->phases;
    int64_t at[AXES] = {0}, same[AXES], r = 0;
    do {
        const int64_t a = locate_cycle(task->plan->patch.axes, phase, at, same);
        vf pairs[TRIPLE] = {0}, squares[TRIPLE] = {0};
        for (int64_t number = 0; number < phase->chunk_count; number++) {
            const struct chunk *chunk = phase->chunks + number;
            if (chunk->skips && !reaches(task, chunk, at)) continue;
            for (int64_t i = chunk->segment; i < chunk->segment + chunk->segment_count; i++)
                measure_segment(element(task->patch, a + phase->segments[i].patch, F32), phase->segments[i].length,
                                pairs, squares);
            float *const settled = stretch_pairs(task, s, number);
            if (settled) settled[r] = signed_sum(pairs), pairs[0] = pairs[1] = pairs[2] = (vf){0};
        }
        s->states[r].squares = sum_lanes(squares[0] + squares[1] + squares[2])[0];
        s->rows[r] = (struct row_place){a, r * PANEL, task->finish.out ? target_offset(task, at) : 0};
    } while (r++, next_position(at, task->tile.count, AXES));
}

/* Those that are plain, or those that are not, less any for which the chunk lies in the padding. */
static void choose_rows(const struct rows_in_hand *rows, const struct chunk *chunk, bool plain, struct product *p) {
    const struct scratch *s = &rows->s;
    p->segments = rows->task->plan->phases->segments + chunk->segment, p->segment_count = chunk->segment_count;
    if (p->continues && chunk[-1].skips == chunk->skips &&
        !memcmp(chunk[-1].first, chunk->first, sizeof chunk->first) &&
        !memcmp(chunk[-1].end, chunk->end, sizeof chunk->end))
        return;
    p->rows = s->rows, p->row_count = rows->count;
    if (!chunk->skips && rows->plain == plain * rows->count) return;
    int64_t at[AXES] = {0}, r = 0, count = 0;
    do {
        s->chosen[count] = s->rows[r];
        count += s->states[r].is_plain == plain && (!chunk->skips || reaches(rows->task, chunk, at));
    } while (r++, next_position(at, rows->task->tile.count, AXES));
    p->rows = s->chosen, p->row_count = count;
}

INLINE struct product start_product(const struct rows_in_hand *rows, int lanes, const float *weights) {
    return (struct product){.dot = FLOATS,
                            .lanes = (int)round_up(lanes, VL),
                            .a = rows->task->patch,
                            .b = (const int32_t *)weights,
                            .step = 1,
                            .partial = (int32_t *)rows->s.partial,
                            .next_bytes = 4};
}

/* Returns whether it is the last. */
static bool take_chunk(const struct rows_in_hand *rows, const float *panel, int64_t number, bool plain,
                       struct product *p) {
    const struct convolution_plan *plan = rows->task->plan;
    const struct chunk *chunks = plan->phases->chunks;
    const bool is_last = number == plan->phases->chunk_count - 1;
    const int64_t next =
        plan->phases->segments[chunks[is_last ? 0 : number + 1].segment].panel + is_last * plan->panel_words;
    p->continues = number > 0, p->next = element(panel, next * PANEL, F32);
    choose_rows(rows, chunks + number, plain, p);
    return is_last;
}

/* False, with nothing written, if the weights do not suit it. */
static bool multiply_in_pairs(const struct rows_in_hand *rows, const float *panel, int lanes, struct ending *ending) {
    struct columns columns = {.lanes = lanes};
    struct product p = start_product(rows, lanes, rows->s.weights);
    const float usual = *rows->s.usual;
    const int64_t words = rows->task->plan->panel_words;
    p.bias = (const int32_t *)columns.pairs;
    for (int64_t i = 0, is_last = false; !is_last; i++) {
        is_last = take_chunk(rows, panel, i, false, &p);
        if (!i && !choose_scales(&columns, &p, panel, usual / (float)words)) return false;
        scale_chunk(&columns, &p, panel, rows->s.weights);
        if (is_last && !settle_columns(&columns, words, usual, ending)) return false;
        if (p.row_count) multiply_triples(&p, stretch_pairs(rows->task, &rows->s, i), is_last ? ending : NULL);
    }
    return true;
}

static void multiply_plainly(const struct rows_in_hand *rows, const float *panel, int lanes, struct ending *ending) {
    struct product p = start_product(rows, lanes, panel);
    for (int64_t i = 0, is_last = false; !is_last; i++) is_last = take_chunk(rows, panel, i, true, &p), multiply(&p);
    for (const struct row_place *row = p.rows; row < p.rows + p.row_count; row++)
        write_sums(p.lanes / VL, ending, row->out, (const vf *)(rows->s.partial + row->partial));
}

static struct ending ending_of(const struct rows_in_hand *rows, int64_t channel, int lanes) {
    const struct task *task = rows->task;
    struct ending ending = {.finish = {task->sums + (channel - task->channel), NULL, 0, -INFINITY, INFINITY},
                            .last = 4 * ((lanes - 1) % VL + 1),
                            .rows = rows->s.states};
    if (task->finish.out) ending.finish = task->finish, ending.finish.out += channel;
    if (ending.finish.residual) ending.finish.residual += channel;
    for (int i = 0; task->bias && i < lanes; i += VL)
        ending.bias[i / VL] = (vf)load_bytes(task->bias + channel + i, 4 * (int)min(VL, lanes - i));
    return ending;
}

static void mark_plain_rows(struct rows_in_hand *rows, bool all) {
    rows->plain = 0;
    for (struct row_state *row = rows->s.states; row < rows->s.states + rows->count; row++)
        rows->plain += row->is_plain = all || !is_near(vf_splat(row->squares), *rows->s.usual);
}

void convolve_paired(const struct task *task) {
    struct rows_in_hand rows = {task, carve(task->plan, &(struct arena){task->scratch, 0}), box_size(&task->tile), 0};
    if (task->new_patch) *rows.s.usual = estimate_squares(task), measure_rows(task, &rows.s);
    for (int64_t r = 0; !task->finish.out && r < rows.count; r++) rows.s.rows[r].out = r * task->pitch;
    for (int64_t channel = task->channel, end = channel + task->channels; channel < end; channel += PANEL) {
        const int lanes = (int)min(PANEL, end - channel);
        const float *panel = element(task->weights, channel * task->plan->panel_words, F32);
        struct ending ending = ending_of(&rows, channel, lanes);
        mark_plain_rows(&rows, lanes <= VL); /* one vector would gain nothing */
        if (rows.plain < rows.count && !multiply_in_pairs(&rows, panel, lanes, &ending)) mark_plain_rows(&rows, true);
        rows.plain += ending.doubts;
        if (rows.plain) multiply_plainly(&rows, panel, lanes, &ending);
    }
}
#endif
