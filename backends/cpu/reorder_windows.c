/* Weights of 8 or 16 bits, whose windows are interleaved into words. Each output's weights change type as one run, in
 * the source's order, and their windows are then zipped. That leaves a half or a quarter as many vectors to transpose.
 * On the way back, within one type, the destination's words are picked out of the source's before the transpose. */
#include "reorder.h"
#include "simd/interleave.h"

enum { PITCH = MOST_WINDOW_ROWS + LINE }; /* words; what is loaded or stored past the last stays inside */

/* The first so many bytes of each window's next 16, as words. */
INLINE void zip_piece(int size, int bytes, int32_t *to, const char *from, int64_t step) {
    const int ways = 4 / size;
    vi v[4];
    UNROLLED (int k = 0; k < ways; k++) v[k] = load_bytes(from + k * step, 16);
    UNROLLED (int i = 0; i < bytes / size; i += 4) {
        const vi words =
            size == 2 ? zip(v[0], v[1], 2, i) : zip(zip(v[0], v[1], 1, i / 8), zip(v[2], v[3], 1, i / 8), 2, i % 8);
        store_bytes(to + i, words, 16);
    }
}

/* The words past a window's last tap are overwritten by the next. */
INLINE void zip_windows(int size, int64_t taps, int32_t *to, const int32_t *from, int64_t words) {
    const int64_t bytes = taps * size;
    for (const int32_t *end = from + words; from < end; from += taps, to += taps)
        for (int64_t i = 0; i < bytes; i += 16) {
            if (bytes - i <= 4 * size) zip_piece(size, 4 * size, to + i / size, (const char *)from + i, bytes);
            else if (bytes - i <= 12 && size == 1) zip_piece(size, 12, to + i, (const char *)from + i, bytes);
            else zip_piece(size, 16, to + i / size, (const char *)from + i, bytes);
        }
}

static bool convert_column(const struct job *job, const struct tile *tile, int64_t column, int32_t *to) {
    const struct reorder_plan *plan = job->plan;
    const int64_t at = tile->scale + job->nest->column_scale[column], count = tile->size[ROWS] * tile->size[RUN];
    const void *from = element(job->src, tile->src + job->nest->column_src[column], plan->src_type);
    if (plan->src_type == plan->dst_type && !plan->quantized)
        return write_bytes(to, from, 4 * tile->size[ROWS], false), true;
    const struct joined_row row = row_of(job, at, to, false);
    return convert_run(&row, from, plan->src_type, count, 0);
}

/* A column is zipped while the next is converted, since its loads would wait for stores that they only overlap. */
bool pack_windows(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const int type = job->plan->dst_type;
    const int64_t rows = tile->size[ROWS], columns = tile->size[COLUMNS], taps = nest->run.src;
    _Alignas(64) int32_t runs[2][PITCH], words[LINE][PITCH];
    if (!convert_column(job, tile, 0, runs[0])) return false;
    for (int64_t first = 0; first < columns; first += LINE) {
        const int64_t width = min(LINE, columns - first);
        for (int64_t i = 0; i < width; i++) {
            if (first + i + 1 < columns) convert_column(job, tile, first + i + 1, runs[(i + 1) % 2]);
#define ZIP(taps) \
    size_of(type) == 1 ? zip_windows(1, taps, words[i], runs[i % 2], rows) \
                       : zip_windows(2, taps, words[i], runs[i % 2], rows)
            if (taps == 9) ZIP(9);
            else ZIP(taps);
        }
        transpose_runs(&(struct rows){.base = (int32_t *)element(job->dst, tile->dst, type) + first,
                                      .offsets = nest->row_words,
                                      .width = width,
                                      .is_cached = true},
                       &(struct runs){.base = words, .stride = PITCH, .count = width, .length = rows, .type = S32});
    }
    return true;
}

/* Each word of the destination, for all the outputs at once. `offsets` are of elements, within the source's words. */
INLINE void pick_words(int size, int32_t *to, const int32_t *from, const int64_t *offsets, int64_t words,
                       int64_t outputs) {
    const unsigned ways = 4 / size, bits = 8 * size;
    const bool stay_whole = offsets[1] == 1;
    for (int64_t first = 0; first < outputs; first += VL) {
        const int bytes = 4 * (VL > 8 ? (int)min(VL, outputs - first) : VL);
        for (int64_t i = 0; i < words; i++) {
            vu word = stay_whole ? (vu)load_bytes(from + first + (uint64_t)offsets[i * ways] / ways, bytes) : (vu){0};
            UNROLLED (unsigned k = 0; k < ways && !stay_whole; k++) {
                const uint64_t at = offsets[i * ways + k];
                const vu holder = (vu)load_bytes(from + first + at / ways, bytes);
                word |= (holder >> (unsigned)(at % ways * bits) & ((1u << bits) - 1)) << k * bits;
            }
            store_bytes(to + i * outputs + first, (vi)word, bytes);
        }
    }
}

void unpack_windows(const struct job *job, const struct tile *tile, int32_t *scratch) {
    const struct reorder_nest *nest = job->nest;
    const int type = job->plan->dst_type;
    const int64_t outputs = tile->size[ROWS], words = tile->size[COLUMNS] * size_of(type) / 4;
    const int32_t *from = element(job->src, tile->src, type);
    size_of(type) == 1 ? pick_words(1, scratch, from, nest->column_src, words, outputs)
                       : pick_words(2, scratch, from, nest->column_src, words, outputs);
    transpose_runs(
        &(struct rows){
            .base = element(job->dst, tile->dst, type), .offsets = nest->row_words, .width = words, .is_cached = true},
        &(struct runs){.base = scratch, .stride = outputs, .count = words, .length = outputs, .type = S32});
}

/* A column is as many words as give each of their elements 16 bytes of a row of its own. */
INLINE void split_words_of(int size, const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const int ways = 4 / size;
    const int64_t apart = nest->run.dst * size, columns = tile->size[COLUMNS], *const offsets = nest->column_src;
    for (int64_t row = 0; row < tile->size[ROWS]; row++) {
        const char *from = (const char *)job->src + (tile->src + nest->row_src[row]) * size;
        char *to = (char *)job->dst + (tile->dst + nest->row_dst[row]) * size;
        for (int64_t column = 0; column < columns; column++, to += 16) {
            vi v[4];
            UNROLLED (int k = 0; k < ways; k++) v[k] = load_bytes(from + offsets[column] * size + 16 * k, 16);
            zip_to_planes(v, ways, size);
            UNROLLED (int k = 0; k < ways; k++) store_bytes(to + k * apart, v[k], 16);
        }
    }
}

void split_words(const struct job *job, const struct tile *tile) {
    size_of(job->plan->dst_type) == 1 ? split_words_of(1, job, tile) : split_words_of(2, job, tile);
}
