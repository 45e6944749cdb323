/* Reads a chain into what requantise.c needs of it. */
#include "requantise_lanes.h"

/* The bound on the errors of these channels' estimates. Those whose bias is over MOST_BIAS have none. */
static int32_t margin_of(const struct requantiser *q, int64_t first, int64_t end) {
    const struct parameter *shifts = &q->dequantise->parameters[2];
    vf most = {0};
    for (int64_t channel = first; channel < (shifts->arg ? end : first + 1); channel += VL) {
        const vf bias = bias_bound(q, parameter_lanes(shifts, q->args, channel, (int)min(VL, end - channel)) * q->gain);
        most = vf_max(vf_where(is_estimated(bias), bias), most);
    }
    UNROLLED (int half = VL / 2; half; half /= 2) most = vf_max(most, (vf)vi_permute((vi)most, lane_numbers() ^ half));
    return LEAST_MARGIN + (int32_t)(most[0] / (BIAS_PER_UNIT * STEP));
}

/* Takes what it can from the end of some steps, of which the first makes reals. */
static void take_steps(struct requantiser *q, const struct step *first, const struct step *end) {
    static const struct step UNCHANGED = {.kind = AFFINE, .parameters = {[1] = {.value = 1}, [2] = {.value = -0.0f}}};
    if (end > first && end[-1].kind == ELTWISE && end[-1].algorithm == CLAMP)
        end--, q->low = end->parameters[0].value, q->high = end->parameters[1].value;
    const bool is_planar = q->target->block == 1 && q->target->channels > 1;
    const bool adds = end - first == 2 && first[1].kind == ADD && size_of(first[1].image.type) == 1 && !is_planar;
    if (end - first != 1 + adds || first->kind != DEQUANTISE) {
        q->dequantise = &UNCHANGED, q->leading = (struct chain){end - first, first};
        return;
    }
    q->dequantise = first, q->add = adds ? first + 1 : NULL;
    if (!adds) return;
    q->residual_zero_point = q->add->parameters[0].value + 128 * (q->add->image.type == S8);
    q->residual_scale = q->add->parameters[1].value;
}

struct requantiser requantiser(const struct chain *chain, const struct image *target, const uintptr_t *args,
                               int64_t first, int64_t end) {
    const struct step *last = chain->steps + chain->count - 1;
    struct requantiser q = {.target = target, .args = args, .low = -INFINITY, .high = INFINITY};
    take_steps(&q, chain->steps, last + (target->type == F32));
    if (target->type == F32) return q;
    const int32_t sign = target->type == S8 ? 128 : 0;
    q.scale = last->parameters[0].value, q.gain = STEP / q.scale;
    q.zero_point = (int32_t)last->parameters[1].value + sign;
    const int32_t margin = margin_of(&q, first, end);
    q.origin = (float)((q.zero_point - 128) * STEP + STEP / 2 + margin), q.closeness = closeness_within(margin);
    const vi ends = in_steps(&q, (vf){-INFINITY, INFINITY}); /* the scale may be negative */
    q.limits =
        (struct limits){in_each_byte(min(ends[0], ends[1])), in_each_byte(max(ends[0], ends[1])), in_each_byte(sign)};
    q.adjusts = sign || q.limits.lowest[0] || ~q.limits.highest[0];
    return q;
}
