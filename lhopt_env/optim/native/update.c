/* The update of a `NativeBucket`. It follows `Adam`, `Shampoo`, `Side` and `Bucket.descend`. */

typedef struct { int64_t length, blocks, size; float *gram, *root; } Side;
/* Under Adam it has a variance. Under Shampoo it has a direction, a usual norm and sides. */
typedef struct {
    int64_t index, size;
    float *momentum, *variance, *direction, *usual_norm, *previous, *start, *move;
    Side left, right;
} Param;

/* `table` is the updater's, with a column for each of the run's `params`. */
#define COEFFICIENT(name) ((float)table[name * params + p->index])
#define EACH_PARAM for (const Param *p = own; p < own + count; p++, weights++, gradients++)
#define EACH_BLOCK(side) \
    for (long start = 0, n; n = LEAST(side.size, side.length - start), n > 0; start += side.size)
#define BLOCK(kept, side) ((Matrix){side.kept + start * side.size, side.size, 1})

static void times_right_root(const Param *p, float *to, float *x) {
    long m = p->right.length;
    EACH_BLOCK(p->right) {
        product((Matrix){to + start, m, 1}, (Matrix){x + start, m, 1}, BLOCK(root, p->right), p->left.length, n, n);
    }
}

static void left_root_times(const Param *p, float *to, float *x) {
    long m = p->right.length;
    EACH_BLOCK(p->left) {
        product((Matrix){to + start * m, m, 1}, BLOCK(root, p->left), (Matrix){x + start * m, m, 1}, n, m, n);
    }
}

/* Takes the rows of y, brought to this norm, into a side's Gram matrices. */
static void add_to_grams(Side side, float *y, long rows, float norm, float mix, float *work) {
    long size = rows * side.length;
    float found = norm_of(y, size), factor = norm / (found > 1e-30f ? found : 1e-30f);
    EACH_VECTOR(size, WRITE(y, READ(y) * factor))
    EACH_BLOCK(side) {
        float *gram = BLOCK(gram, side).at;
        if (n < side.size) memset(work, 0, 4 * side.size * side.size);
        Matrix block = {y + start, side.length, 1}, turned = {y + start, 1, side.length};
        product((Matrix){work, side.size, 1}, turned, block, n, n, rows);
        EACH_VECTOR(side.size * side.size, WRITE(gram, lerp(READ(gram), READ(work), splat(mix))))
    }
}

static void start_from_identity(Side side) {
    for (long i = 0; i < side.blocks * side.size; i++) {
        float *entry = side.root + i * side.size + i % side.size;
        *entry += *entry == 0;
    }
}

void update_grams(const Param *own, long count, float *work, float **weights, const double *table, long params,
                  float mix) {
    float **gradients = weights + count;
    EACH_PARAM {
        long rows = p->left.length, columns = p->right.length;
        float *g = work, *y = g + p->size, *turned = y + p->size, *rest = turned + p->size, scale = COEFFICIENT(SCALE);
        if (COEFFICIENT(COUNT) == 1) start_from_identity(p->left), start_from_identity(p->right);
        EACH_VECTOR(p->size, WRITE(g, READ(*gradients) * scale))
        float norm = norm_of(g, p->size);
        times_right_root(p, y, g);
        for (long j = 0; j < columns; j++) {
            for (long i = 0; i < rows; i++) turned[j * rows + i] = y[i * columns + j];
        }
        add_to_grams(p->left, turned, columns, norm, mix, rest);
        left_root_times(p, y, g);
        add_to_grams(p->right, y, rows, norm, mix, rest);
    }
}

static void flush(float *x, long size, float below) {
    EACH_VECTOR(size, WRITE(x, pick(magnitude(READ(x)) < below, splat(0), READ(x))))
}

static void shrink(float *a, long n, float noise) {
    float variances[LARGEST_BLOCK], scales[LARGEST_BLOCK], live = 0;
    for (long i = 0; i < n; i++) {
        variances[i] = a[i * n + i], a[i * n + i] = 0;
        scales[i] = 1 / __builtin_sqrtf(variances[i] + 1e-8f), live += variances[i] > 1e-8f;
    }
    V found = {0};
    for (long i = 0; i < n; i++) EACH_VECTOR(n, V x = READ(a + i * n) * scales[i] * READ(scales); found += x * x)
    float kept = 1 - LEAST(1, noise * live * (live - 1) / (total(found) + 1e-8f));
    EACH_VECTOR(n * n, WRITE(a, READ(a) * kept))
    for (long i = 0; i < n; i++) a[i * n + i] = variances[i];
}

/* Returns 0 if a block dominates the others, and so needs more than float32. */
static int refresh_side(Side side, float damping, float noise, float *work) {
    long n = side.size;
    double trace = 0;
    flush(side.gram, side.blocks * n * n, NEGLIGIBLE);
    for (long i = 0; i < side.blocks * n; i++) trace += side.gram[i * n + i % n];
    float mean = __builtin_fmax(trace / (side.blocks * n), SMALLEST_MEAN);
    for (long start = 0; start < side.blocks * n; start += n) {
        float *gram = BLOCK(gram, side).at, own_trace = 0;
        EACH_VECTOR(n * n, WRITE(work, READ(gram) / mean))
        flush(work, n * n, NEGLIGIBLE_SHARE);
        for (long i = 0; i < n; i++) own_trace += work[i * n + i];
        if (side.blocks > DOMINANT && own_trace > DOMINANT * n) return 0;
        shrink(work, n, noise);
        inverse_root(BLOCK(root, side).at, work, n, damping, own_trace, work + (n * n + LANES - 1) / LANES * LANES);
    }
    return 1;
}

int refresh_roots(const Param *own, long count, float *work, float damping, float samples) {
    for (const Param *p = own; p < own + count; p++) {
        flush(p->momentum, p->size, NEGLIGIBLE);
        if (!refresh_side(p->left, damping, 1 / (samples * p->right.length), work)) return 0;
        if (!refresh_side(p->right, damping, 1 / (samples * p->left.length), work)) return 0;
    }
    return 1;
}

/* Leaves P N Q in the direction, and returns the factor that brings it to its size. */
static float shampoo(const Param *p, const float *gradient, float scale, float mix, float *work) {
    EACH_VECTOR(p->size,
        V g = READ(gradient) * scale, m = lerp(READ(p->momentum), g, splat(mix));
        WRITE(p->momentum, m); WRITE(p->direction, lerp(m, g, splat(mix))))
    times_right_root(p, work, p->direction);
    left_root_times(p, p->direction, work);
    float norm = norm_of(p->direction, p->size);
    *p->usual_norm += USUAL_MIX * mix * (norm - *p->usual_norm);
    double divisor = __builtin_fmax(norm, FADE_BELOW * *p->usual_norm);
    return UPDATE_RMS * __builtin_sqrt(p->size) / __builtin_fmax(divisor, 1e-30);
}

static void adam(const Param *p, const float *gradient, float scale, float mix, float mix_two, float eps, float *u) {
    EACH_VECTOR(p->size,
        V g = READ(gradient) * scale, m = lerp(READ(p->momentum), g, splat(mix));
        V v = lerp(READ(p->variance), g * g, splat(mix_two));
        WRITE(p->momentum, m); WRITE(p->variance, v); WRITE(u, m / (root(v) + eps)))
}

void update(const Param *own, long count, float *work, float **weights, const double *table, long params,
            int decays_idle) {
    float **gradients = weights + count;
    EACH_PARAM {
        float scale = COEFFICIENT(SCALE), mix = COEFFICIENT(MIX);
        float lr = COEFFICIENT(LR), decay = COEFFICIENT(WEIGHT_DECAY);
        float *direction = p->variance ? work : p->direction, factor = COEFFICIENT(ADAM_GAIN);
        if (p->variance) adam(p, *gradients, scale, mix, COEFFICIENT(MIX_TWO), COEFFICIENT(EPS), direction);
        else factor = shampoo(p, *gradients, scale, mix, work);
        EACH_VECTOR(p->size,
            V u = READ(direction) * factor, w = READ(*weights), pull = decay * w;
            WRITE(direction, u);
            WRITE(*weights, w - lr * pick(READ(p->momentum) != 0, u + pull, decays_idle ? pull : splat(0))))
    }
}
