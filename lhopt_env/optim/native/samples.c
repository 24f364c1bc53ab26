/* What a `NativeBucket` measures for the statistics. Each follows the method of `Bucket` that has its name. */

#define ADD_PRODUCTS(tensors, ...) { \
    static const int pairs[] = {__VA_ARGS__}; \
    for (int k = 0; k < sizeof pairs / sizeof *pairs; k += 2) { \
        *found++ = dot(tensors[pairs[k]], tensors[pairs[k + 1]], p->size); \
    } }

void keep(const Param *own, long count, float *work, float **weights) {
    float **gradients = weights + count;
    EACH_PARAM memcpy(p->previous, *gradients, 4 * p->size);
}

void sample(const Param *own, long count, float *work, float **weights, const double *table, long params,
            float *found) {
    float **gradients = weights + count;
    EACH_PARAM {
        float eps = COEFFICIENT(EPS), gain = COEFFICIENT(ADAM_GAIN);
        if (p->variance) EACH_VECTOR(p->size, WRITE(work, READ(p->momentum) / (root(READ(p->variance)) + eps) * gain))
        const float *five[] = {*gradients, p->previous, p->momentum, p->variance ? work : p->direction, *weights};
        ADD_PRODUCTS(five, SAMPLE_PAIRS)
    }
}

void measure_move(const Param *own, long count, float *work, float **weights, float *found) {
    for (const Param *p = own; p < own + count; p++, weights++) {
        EACH_VECTOR(p->size, WRITE(work, READ(*weights) - READ(p->start)))
        const float *three[] = {*weights, work, p->move};
        ADD_PRODUCTS(three, MOVE_PAIRS)
    }
}

void begin_move(const Param *own, long count, float *work, float **weights) {
    for (const Param *p = own; p < own + count; p++, weights++) {
        EACH_VECTOR(p->size, WRITE(p->move, READ(*weights) - READ(p->start)); WRITE(p->start, READ(*weights)))
    }
}
