/* The sums of one strip of depthwise_triples.c. It goes down the plane, so that each word of three pixels is made once.
 * Lanes are in the order that packing undoes: a vector is four channels of two pixels of a block, or else four channels
 * of one pixel and the four that are 16 on. */
#pragma once
#include "depthwise_triples_filters.h"

enum { MOST_LOADS = 5 };

/* Constants, of which each combination has its own function. */
struct shape {
    bool is_blocked, is_signed;
    int stride;
};

/* A strip is 32 bytes wide in blocks, or else two pixels. Each part of its channels takes a pass of two vectors. */
INLINE int strip_columns(struct shape shape) { return shape.is_blocked ? 4 : 2; }
INLINE int part_count(struct shape shape) { return shape.is_blocked ? 2 : 4; }
#define EACH_PART(part) UNROLLED (int part = 0; part < part_count(shape); part++)
#define BOTH(u) UNROLLED (int u = 0; u < 2; u++)

/* Where a strip's loads lie, in one row after another. */
struct walk {
    const char *from;
    int64_t line;
};

INLINE void descend(struct walk *walk) { walk->from += walk->line; }

struct strip {
    struct walk first, inner, last; /* the outer loads may meet the padding, and then lie elsewhere */
    int64_t step;                   /* from pixel to pixel, in the source and in the target */
    int64_t rows;
    bool pads_top, pads_bottom;
    vi padding;
};

INLINE int load_count(struct shape shape) { return shape.is_blocked ? 2 * shape.stride : 3 + shape.stride; }

/* In pixels. The last load ends where the strip's windows do. */
INLINE int load_place(struct shape shape, int i) {
    return !shape.is_blocked ? i : shape.stride == 1 ? 2 * i : i / 2 * 4 + i % 2;
}

INLINE vi as_unsigned(struct shape shape, vi bytes) { return shape.is_signed ? bytes ^ in_each_byte(128) : bytes; }

/* In blocks, these are columns (u, u + 2) with a stride of 1, or else (2 u, 2 u + 1). */
INLINE void words_of_blocks(struct shape shape, int part, const vi loaded[], vi words[2]) {
    const vi order = (lane_numbers() & 3) * 0x01010101 + (shape.stride == 1 ? 0x08040400 : 0x0c080400);
    BOTH (u) {
        const vf *two = (const vf *)loaded + 2 * u * (shape.stride - 1);
        const vf pixels = part ? _mm256_shuffle_ps(two[0], two[1], 0xdd) : _mm256_shuffle_ps(two[0], two[1], 0x88);
        words[u] =
            INTRINSIC(shuffle_epi8, M(as_unsigned(shape, (vi)pixels)), M(order + (shape.stride == 1) * u * 0x04040404));
    }
}

INLINE void words_of_pixels(struct shape shape, int part, const vi loaded[], vi words[2]) {
    vi pairs[MOST_LOADS];
    UNROLLED (int i = 0; i + 1 < load_count(shape); i++)
        pairs[i] = part / 2 ? INTRINSIC(unpackhi_epi8, M(loaded[i]), M(loaded[i + 1]))
                            : INTRINSIC(unpacklo_epi8, M(loaded[i]), M(loaded[i + 1]));
    BOTH (u) {
        const vi *two = pairs + u * shape.stride;
        words[u] = as_unsigned(shape, part % 2 ? INTRINSIC(unpackhi_epi16, M(two[0]), M(two[1]))
                                               : INTRINSIC(unpacklo_epi16, M(two[0]), M(two[1])));
    }
}

INLINE void next_words(struct shape shape, int part, struct strip *strip, vi words[2]) {
    const int last = load_count(shape) - 1;
    vi loaded[MOST_LOADS];
    loaded[0] = vi_load(strip->first.from), loaded[last] = vi_load(strip->last.from);
    UNROLLED (int i = 1; i < last; i++)
        loaded[i] = vi_load(strip->inner.from + (load_place(shape, i) - 1) * (shape.is_blocked ? VL : strip->step));
    descend(&strip->first), descend(&strip->inner), descend(&strip->last);
    (shape.is_blocked ? words_of_blocks : words_of_pixels)(shape, part, loaded, words);
}

/* Each row of outputs fetches a line from `ahead`. */
INLINE void sum_part(struct shape shape, int part, const union filter *filter, struct strip strip, vi *sums,
                     struct walk ahead) {
    const struct taps top = filter->rows[0], middle = filter->rows[1], bottom = filter->rows[2];
    const int parts = part_count(shape);
    vi words[2], next[2], later[2]; /* sums that still lack one row of taps, or two */
    if (strip.pads_top) words[0] = words[1] = as_unsigned(shape, strip.padding);
    else next_words(shape, part, &strip, words);
    BOTH (u) later[u] = plus_row(filter->bias, words[u], top);
    next_words(shape, part, &strip, words);
    BOTH (u) next[u] = plus_row(later[u], words[u], middle);
    if (shape.stride == 1)
        BOTH (u) later[u] = plus_row(filter->bias, words[u], top);
    _Pragma("GCC unroll 1") for (vi *last = sums + (strip.rows - 1) * 2 * parts; sums < last; sums += 2 * parts) {
        prefetch(ahead.from, 0);
        if (shape.is_blocked && shape.stride == 2 && !part) prefetch(ahead.from, 64);
        descend(&ahead);
        next_words(shape, part, &strip, words);
        BOTH (u) {
            sums[u * parts] = plus_row(next[u], words[u], bottom);
            if (shape.stride == 1) next[u] = plus_row(later[u], words[u], middle);
            later[u] = plus_row(filter->bias, words[u], top);
        }
        if (shape.stride == 1) continue;
        next_words(shape, part, &strip, words);
        BOTH (u) next[u] = plus_row(later[u], words[u], middle);
    }
    if (strip.pads_bottom) words[0] = words[1] = as_unsigned(shape, strip.padding);
    else next_words(shape, part, &strip, words);
    BOTH (u) sums[u * parts] = plus_row(next[u], words[u], bottom);
}
