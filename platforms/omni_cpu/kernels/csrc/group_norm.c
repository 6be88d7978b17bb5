// Group norm for channels-last float32. Its sums are in double and about a value of each group, so that a large
// mean costs no digits. They are taken over fixed chunks of pixels, so the result does not depend on the threads.

#include <math.h>

#define CHUNK 128  // pixels

static long chunks_of(long pixels) { return (pixels + CHUNK - 1) / CHUNK; }

// In doubles, for each channel of each picture: two sums a chunk, and one that holds two floats.
long scratch_size(long pixels) { return 2 * chunks_of(pixels) + 1; }

void group_norm(const float *x, const float *weight, const float *bias, float *y, double *scratch, long count,
                long pixels, long channels, long groups, double eps, long threads) {
    long chunks = chunks_of(pixels), width = channels / groups;
    float *means = (float *)(scratch + count * chunks * 2 * channels), *scales = means + count * channels;

#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long index = 0; index < count * channels; index++)  // at first, the group's first value
            means[index] = x[index / channels * pixels * channels + index % channels / width * width];

#pragma omp for
        for (long task = 0; task < count * chunks; task++) {
            long picture = task / chunks, first = task % chunks * CHUNK;
            double *sums = scratch + task * 2 * channels, *squares = sums + channels;
            const float *origin = means + picture * channels;
            for (long channel = 0; channel < channels; channel++) sums[channel] = squares[channel] = 0;
            for (long pixel = first; pixel < first + CHUNK && pixel < pixels; pixel++) {
                const float *row = x + (picture * pixels + pixel) * channels;
#pragma omp simd
                for (long channel = 0; channel < channels; channel++) {
                    double value = row[channel] - origin[channel];
                    sums[channel] += value;
                    squares[channel] += value * value;
                }
            }
        }

#pragma omp for
        for (long task = 0; task < count * groups; task++) {
            long picture = task / groups, first = task % groups * width;
            double sum = 0, square = 0;
            for (long chunk = 0; chunk < chunks; chunk++) {
                const double *sums = scratch + (picture * chunks + chunk) * 2 * channels;
                for (long channel = first; channel < first + width; channel++) {
                    sum += sums[channel];
                    square += sums[channels + channel];
                }
            }
            double offset = sum / (pixels * width), variance = square / (pixels * width) - offset * offset;
            for (long channel = first; channel < first + width; channel++) {
                means[picture * channels + channel] += offset;
                scales[picture * channels + channel] = weight[channel] / sqrt((variance < 0 ? 0 : variance) + eps);
            }
        }

#pragma omp for
        for (long task = 0; task < count * chunks; task++) {
            long picture = task / chunks, first = task % chunks * CHUNK;
            const float *mean = means + picture * channels, *scale = scales + picture * channels;
            for (long pixel = first; pixel < first + CHUNK && pixel < pixels; pixel++) {
                long start = (picture * pixels + pixel) * channels;
#pragma omp simd
                for (long channel = 0; channel < channels; channel++)
                    y[start + channel] = (x[start + channel] - mean[channel]) * scale[channel] + bias[channel];
            }
        }
    }
}
