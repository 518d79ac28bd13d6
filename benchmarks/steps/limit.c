/* The bag step in plain C, as the limit to measure against: sum-pool, squared loss, exact Adagrad.
 * It checks nothing, and knows its one optimizer. Rows have at most 1,024 floats. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static void prefetch(const float *row, int width) {
  for (int c = 0; c < width; c += 16) __builtin_prefetch(row + c, 1);
}

void step(float *table, float *squares, const int32_t *ids, const int32_t *offsets,
          const float *target, float *errors, int bags, int width, float rate, float epsilon) {
  int count = offsets[bags];
#pragma omp parallel
  {
#pragma omp for
    for (int bag = 0; bag < bags; bag++) {
      float *error = errors + (size_t)bag * width;
      for (int c = 0; c < width; c++) error[c] = -target[(size_t)bag * width + c];
      for (int i = offsets[bag]; i < offsets[bag + 1]; i++) {
        if (i + 16 < count) prefetch(table + (size_t)ids[i + 16] * width, width);
        const float *row = table + (size_t)ids[i] * width;
        for (int c = 0; c < width; c++) error[c] += row[c];
      }
    }

    /* Each thread owns the ids that hash to it, and chains the copies of each. A slot holds the
     * position of an id's latest copy, counted from 1. */
    int thread = omp_get_thread_num();
    int threads = omp_get_num_threads();
    int bits = 33 - __builtin_clz(count);
    int *slots = calloc((1 << bits) + 3 * count, sizeof(int));
    int *earlier = slots + (1 << bits);
    int *bag_of = earlier + count;
    int *used = bag_of + count;
    int distinct = 0;
    for (int bag = 0; bag < bags; bag++) {
      for (int i = offsets[bag]; i < offsets[bag + 1]; i++) {
        uint32_t hash = ids[i] * 0x9E3779B1u;
        if ((int)(hash >> 8 & 0xFF) * threads >> 8 != thread) continue;
        uint32_t slot = hash >> (32 - bits);
        while (slots[slot] && ids[slots[slot] - 1] != ids[i]) slot = (slot + 1) & ((1 << bits) - 1);
        if (!slots[slot]) used[distinct++] = slot;
        earlier[i] = slots[slot];
        slots[slot] = i + 1;
        bag_of[i] = bag;
      }
    }

    float gradient[1024];
    for (int u = 0; u < distinct; u++) {
      if (u + 8 < distinct) {
        size_t ahead = (size_t)ids[slots[used[u + 8]] - 1] * width;
        prefetch(table + ahead, width);
        prefetch(squares + ahead, width);
      }
      size_t at = (size_t)ids[slots[used[u]] - 1] * width;
      memset(gradient, 0, width * sizeof(float));
      for (int i = slots[used[u]]; i; i = earlier[i - 1]) {
        const float *error = errors + (size_t)bag_of[i - 1] * width;
        for (int c = 0; c < width; c++) gradient[c] += error[c];
      }
      for (int c = 0; c < width; c++) {
        squares[at + c] += gradient[c] * gradient[c];
        table[at + c] -= rate * gradient[c] / sqrtf(squares[at + c] + epsilon);
      }
    }
    free(slots);
  }
}
