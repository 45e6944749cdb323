/* Transposes that go through a buffer, since their rows are slow to stream a block at a time. */
#include "rows.h"

/* The rows pass through a buffer a piece at a time. What a piece leaves of its last line goes out with the next. */
void stream_transposed(const struct rows *rows, const struct runs *runs) {
    enum { BAND = 64, PIECE = 64, PITCH = PIECE + 2 * LINE };
    _Alignas(64) int32_t held[BAND][PITCH];
    for (int64_t top = 0, height; top < runs->length; top += height) {
        height = runs->length - top <= BAND ? runs->length - top : BAND / 2;
        const int64_t next_band = top + height < runs->length ? height : runs->ahead - top;
        for (int64_t first = 0, width; first < runs->count; first += width) {
            const bool is_last = runs->count - first < PIECE + LINE;
            const int64_t start = first * runs->stride;
            width = is_last ? runs->count - first : PIECE;
            transpose_runs(&(struct rows){held[0] + LINE, NULL, PITCH, width, rows->to_float, false, true, false},
                           &(struct runs){element(runs->base, start + top, runs->type), NULL, runs->stride, width,
                                          height, runs->type, is_last ? next_band - start : width * runs->stride});
            for (int64_t r = 0; r < height; r++) {
                int32_t *to = row_start(rows, top + r) + first, *from = held[r] + LINE;
                const int64_t into_line = (uintptr_t)to % 64 / 4, back = first ? into_line : 0;
                if (first && !is_last && (uintptr_t)to % 4 == 0)
                    UNROLLED (int i = 0; i < PIECE; i += VL) stream_vector(to - back + i, vi_load(from - back + i));
                else write_bytes(to - back, from - back, 4 * (back + width - (is_last ? 0 : into_line)), true);
                if (!is_last) memcpy(held[r], from + PIECE - LINE, 4 * LINE);
            }
        }
    }
}

/* A core has few stores on their way at once, so the shuffles hide behind them only in short turns: each block is
 * followed by as many lines of the rows before. */
void stream_adjoining(const struct rows *rows, const struct runs *runs, int32_t *scratch) {
    const int64_t across = rows->width, band = across <= LINE ? 2 * LINE : LINE, all = runs->length * across;
    int64_t sent = 0, due = 0;                                  /* lanes */
    prefetch(rows->base, 0), prefetch(rows->base + all - 1, 0); /* the lines that other tiles share */
    for (int64_t top = 0, height; top < runs->length; top += height) {
        height = runs->length - top < band + LINE ? runs->length - top : band;
        for (int64_t first = 0, width; first < across; first += width) {
            width = across - first < 2 * LINE ? across - first : LINE;
            transpose_runs(
                &(struct rows){scratch + top * across + first, NULL, across, width, rows->to_float, false, true, false},
                &(struct runs){element(runs->base, first * runs->stride + top, runs->type), NULL, runs->stride, width,
                               height, runs->type, runs->ahead});
            due = min(due + width * height, top * across);
            const int64_t end = due - (int64_t)((uintptr_t)(rows->base + due) / 4 % LINE);
            if (end > sent) write_bytes(rows->base + sent, scratch + sent, 4 * (end - sent), true), sent = end;
        }
    }
    write_bytes(rows->base + sent, scratch + sent, 4 * (all - sent), true);
}

/* Each piece is transposed while the one before it goes out, a few lines of each in turn, so that the shuffles hide
 * behind the stores. Edges overlap the piece before them. */
INLINE void stream_bursts(int type, int height, const struct rows rows, const struct runs runs) {
    const int size = size_of(type), block = min(height, VL);
    const int64_t step = size * runs.stride;
    _Alignas(64) int32_t held[2][LINE * BURST];
    int32_t *to = NULL;
    bool turn = false;
    for (int64_t next = 0; next < runs.count; next += BURST)
        for (int64_t done = 0; done < runs.length; done += height, turn = !turn) {
            const int64_t first = min(next, runs.count - BURST), top = min(done, runs.length - height);
            const char *from = element(runs.base, first * runs.stride + top, type);
            const int32_t *ready = held[!turn];
            for (int column = 0; column < BURST; column += VL, from += VL * step) {
                const char *soon = element(from, runs.ahead, type);
                UNROLLED (int r = 0; r < VL; r++, soon = opaque(soon + step)) prefetch(soon, 0);
                UNROLLED (int i = 0; i < height; i += block) {
                    vi v[VL];
                    load_evenly(type, block, v, from + i * size, step);
                    UNROLLED (int r = 0; r < block; r++)
                        put_lanes(held[turn] + (i + r) * BURST + column, v[r], !is_float(type) && rows.to_float, false);
                }
                for (; to && ready < held[!turn] + (column + VL) * height; to += rows.stride, ready += BURST)
                    UNROLLED (int i = 0; i < BURST; i += VL) stream_vector(to + i, vi_load(ready + i));
            }
            to = rows.base + top * rows.stride + first;
        }
    for (int r = 0; r < height; r++) write_bytes(to + r * rows.stride, held[!turn] + r * BURST, 4 * BURST, true);
}

INLINE void stream_bursts_of(int type, const struct rows *rows, const struct runs *runs) {
    runs->length < LINE ? stream_bursts(type, 8, *rows, *runs) : stream_bursts(type, LINE, *rows, *runs);
}

void stream_in_bursts(const struct rows *rows, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, stream_bursts_of, rows, runs)
}
