/* Products and inverse roots of small matrices. */

#define ROWS 6
#define WIDEST (REGISTERS / 8)
#define UNROLLED _Pragma("GCC unroll 8")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
/* Runs its body for each vector of `size` floats, with `at` its place and `count` its length. */
#define EACH_VECTOR(size, ...) { \
    long at = 0; \
    for (; at + LANES <= (size); at += LANES) { const long count = LANES; __VA_ARGS__; } \
    if (at < (size)) { const long count = (size) - at; __VA_ARGS__; } }
#define READ(from) read_floats((from) + at, count)
#define WRITE(to, x) write_floats((to) + at, x, count)

/* Entry (i, j) is at[i * down + j * across]. */
typedef struct { float *at; long down, across; } Matrix;

/* Some columns of a product, held in registers. Past an edge it repeats the last row or vector. */
INLINE void tiles(Matrix c, Matrix a, Matrix b, long m, long n, long depth, long j, const int width, long count) {
    for (long i = 0; i < m; i += ROWS) {
        V sums[ROWS][WIDEST];
        const float *rows[ROWS], *columns[WIDEST];
        UNROLLED for (int w = 0; w < width; w++) columns[w] = b.at + LEAST(j + w * LANES, n - count);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            rows[r] = a.at + LEAST(i + r, m - 1) * a.down;
            UNROLLED for (int w = 0; w < width; w++) sums[r][w] = splat(0);
        }
        for (long k = 0; k < depth; k++) {
            V below[WIDEST];
            UNROLLED for (int w = 0; w < width; w++) below[w] = read_floats(columns[w] + k * b.down, count);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                UNROLLED for (int w = 0; w < width; w++) sums[r][w] += rows[r][k * a.across] * below[w];
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            float *row = c.at + LEAST(i + r, m - 1) * c.down;
            UNROLLED for (int w = 0; w < width; w++) write_floats(row + (columns[w] - b.at), sums[r][w], count);
        }
    }
}

/* c = a b, for c of m by n. The rows of b and c are contiguous. */
static void product(Matrix c, Matrix a, Matrix b, long m, long n, long depth) {
    if (n < LANES) return tiles(c, a, b, m, n, depth, 0, 1, n);
    for (long j = 0; j < n; j += WIDEST * LANES) {
        long width = LEAST(WIDEST, (n - j + LANES - 1) / LANES);
        if (width == WIDEST) tiles(c, a, b, m, n, depth, j, WIDEST, LANES);
        else if (width == 1) tiles(c, a, b, m, n, depth, j, 1, LANES);
        else if (width == 2) tiles(c, a, b, m, n, depth, j, 2, LANES);
        else tiles(c, a, b, m, n, depth, j, WIDEST - 1, LANES);
    }
}

/* Four sums, so that none waits for the one before. */
static float dot(const float *x, const float *y, long size) {
    V sums[4] = {0};
    for (; size >= 4 * LANES; size -= 4 * LANES) {
        UNROLLED for (int i = 0; i < 4; i++, x += LANES, y += LANES) {
            sums[i] += read_floats(x, LANES) * read_floats(y, LANES);
        }
    }
    EACH_VECTOR(size, sums[0] += READ(x) * READ(y))
    return total(sums[0] + sums[1] + sums[2] + sums[3]);
}

static float norm_of(const float *x, long size) { return __builtin_sqrtf(dot(x, x, size)); }

#define PANEL 8

/* Gauss-Jordan elimination, a panel of rows at a time. It needs no pivoting, since a is positive definite.
   Its eigenvalues are at most 1, and n is a multiple of PANEL and of LANES. */
static void invert(float *a, long n) {
    for (long first = 0; first < n; first += PANEL) {
        float *panel = a + first * n;
        for (long k = 0; k < PANEL; k++) {
            float *pivots = panel + k * n, factors[PANEL], inverse = 1 / pivots[first + k];
            UNROLLED for (long r = 0; r < PANEL; r++) {
                factors[r] = panel[r * n + first + k];
                panel[r * n + first + k] = 0;
            }
            factors[k] = 0, pivots[first + k] = 1;
            for (long at = 0, count = LANES; at < n; at += LANES) {
                V scaled = READ(pivots) * inverse;
                UNROLLED for (long r = 0; r < PANEL; r++) {
                    WRITE(panel + r * n, READ(panel + r * n) - factors[r] * scaled);
                }
                WRITE(pivots, scaled);
            }
        }
        /* With the identity added for now, one subtraction also clears the other rows in the panel's columns. */
        for (long k = 0; k < PANEL; k++) panel[k * n + first + k] += 1;
        for (float *row = a; row < a + n * n; row += 2 * n) {
            if (row >= panel && row < panel + PANEL * n) continue;
            V upper[PANEL], lower[PANEL];
            UNROLLED for (long k = 0; k < PANEL; k++) {
                upper[k] = splat(row[first + k]);
                lower[k] = splat(row[n + first + k]);
            }
            for (long at = 0, count = LANES; at < n; at += LANES) {
                V x = READ(row), y = READ(row + n);
                UNROLLED for (long k = 0; k < PANEL; k++) {
                    x -= upper[k] * READ(panel + k * n);
                    y -= lower[k] * READ(panel + k * n);
                }
                WRITE(row, x), WRITE(row + n, y);
            }
        }
        for (long k = 0; k < PANEL; k++) panel[k * n + first + k] -= 1;
    }
}

/* Zolotarev's best sum of w / (x + s) for 1 / sqrt(x), within 0.02% from x = 0.5 to 6e6. The formulas for s and w are
   in Hale, Higham and Trefethen 2008. Ten inverses take a third of the arithmetic of Newton-Schulz's products. */
static const float SHIFTS[] = {
    0.122562, 1.94192, 14.4652, 98.8491, 667.202, 4496.39, 30349.3, 207394, 1.54486e6, 2.44774e7};
static const float SHARES[] = {
    0.479028, 0.948713, 2.34861, 6.05139, 15.6886, 40.7275, 106.033, 281.22, 846.183, 6769.63};

/* root = (a + damping)^(-1/2), for a of n by n whose eigenvalues are at most `highest`. */
static void inverse_root(float *root, const float *a, long n, float damping, float highest, float *work) {
    long unit = LANES > PANEL ? LANES : PANEL, padded = (n + unit - 1) / unit * unit;
    float *sum = work + padded * padded, level = 0, slope = 0;
    memset(sum, 0, 4 * padded * padded);
    for (int term = 0; term < sizeof SHIFTS / sizeof *SHIFTS; term++) {
        float shift = damping * (1 + SHIFTS[term]), scale = 1 / (highest + shift);
        float share = SHARES[term] * __builtin_sqrtf(damping) * scale;
        if (shift > 16 * highest) {
            /* Over eigenvalues this far below its shift, a term is its tangent within 0.1%, and needs no inverse. */
            float middle = shift + highest / 2, fall = share / scale / middle / middle;
            level += fall * (shift + highest), slope += fall;
            continue;
        }
        memset(work, 0, 4 * padded * padded);
        for (long i = 0; i < n; i++) memcpy(work + i * padded, a + i * n, 4 * n);
        for (long i = 0; i < padded; i++) work[i * padded + i] += shift;
        EACH_VECTOR(padded * padded, WRITE(work, READ(work) * scale))
        invert(work, padded);
        EACH_VECTOR(padded * padded, WRITE(sum, READ(sum) + share * READ(work)))
    }
    for (long i = 0; i < n; i++) {
        for (long j = 0; j <= i; j++) {
            float entry = (sum[i * padded + j] + sum[j * padded + i]) / 2 - slope * a[i * n + j];
            root[i * n + j] = root[j * n + i] = entry;
        }
        root[i * n + i] += level;
    }
}

double squared_norms(float **tensors, const int64_t *sizes, long count) {
    double sum = 0;
    for (long i = 0; i < count; i++) sum += dot(tensors[i], tensors[i], sizes[i]);
    return sum;
}
