/* Moves `[members, size]` tensors into `[size, LANES]` and back. */

INLINE void transpose(V *rows) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        V zipped[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
#pragma GCC unroll 16
        EACH(l) rows[l] = zipped[l];
    }
}

static void load_floats(V *to, const float *from, long size, long members) {
    const float *starts[LANES];
    EACH(l) starts[l] = from + (l < members ? l : members - 1) * size;
    if (size < LANES) {
        for (long i = 0; i < size; i++) EACH(l) to[i][l] = starts[l][i];
        return;
    }
    for (long next = 0; next < size; next += LANES) {
        /* The last square overlaps the one before it. */
        long i = next + LANES <= size ? next : size - LANES;
        V square[LANES];
#pragma GCC unroll 16
        EACH(l) square[l] = read_floats(starts[l] + i, LANES);
        transpose(square);
#pragma GCC unroll 16
        EACH(l) to[i + l] = square[l];
    }
}

static void store_floats(float *to, const V *from, long size, long members) {
    if (size < LANES) {
        for (long l = 0; l < members; l++) for (long i = 0; i < size; i++) to[l * size + i] = from[i][l];
        return;
    }
    for (long next = 0; next < size; next += LANES) {
        long i = next + LANES <= size ? next : size - LANES;
        V square[LANES];
#pragma GCC unroll 16
        EACH(l) square[l] = from[i + l];
        transpose(square);
#pragma GCC unroll 16
        EACH(l) if (l < members) write_floats(to + l * size + i, square[l], LANES);
    }
}

/* Returns whether a value is too large for a float. With one lane it serves a tensor that all members share. */
static int load_integers(float *to, const int64_t *from, long size, long members, long lanes) {
    int refused = 0;
    for (long l = 0; l < lanes; l++) {
        const int64_t *row = from + (l < members ? l : members - 1) * size;
        for (long i = 0; i < size; i++) {
            refused |= (row[i] >= EXACT) | (row[i] <= -EXACT);
            to[i * lanes + l] = row[i];
        }
    }
    return refused;
}

static void store_integers(int64_t *to, const V *from, long size, long members) {
    for (long l = 0; l < members; l++) for (long i = 0; i < size; i++) to[l * size + i] = from[i][l];
}

const Transfers transfers = {load_floats, store_floats, load_integers, store_integers};
