// Group norm for channels-last float32.
//
// The sums are in double, and are of each value's distance from the first value of its group, so a large mean costs no
// digits. They are taken over fixed chunks of pixels, so the result does not depend on the number of threads.

#include <math.h>

#define CHUNK 128  // pixels that one task sums

static long chunks_of(long pixels) { return (pixels + CHUNK - 1) / CHUNK; }

// The doubles of scratch memory that each channel of each picture needs: two sums for each chunk, and one more double
// whose room holds two floats, the mean and the scale.
long scratch_size(long pixels) { return 2 * chunks_of(pixels) + 1; }

void group_norm(const float *x, const float *weight, const float *bias, float *y, double *scratch, long count,
                long pixels, long channels, long groups, double eps, long threads) {
    long chunks = chunks_of(pixels);
    long width = channels / groups;  // the channels in one group
    float *means = (float *)(scratch + count * chunks * 2 * channels);
    float *scales = means + count * channels;

#pragma omp parallel num_threads(threads)
    {
        // 1. Take the first value of each group as its origin. `means` holds the origins until step 3.
#pragma omp for
        for (long index = 0; index < count * channels; index++)
            means[index] = x[index / channels * pixels * channels + index % channels / width * width];

        // 2. For each chunk and channel, sum the distances from the origin, and their squares.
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

        // 3. Add up each group's sums, and work out the mean and the scale of each of its channels.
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
            double offset = sum / (pixels * width);
            double variance = square / (pixels * width) - offset * offset;
            for (long channel = first; channel < first + width; channel++) {
                means[picture * channels + channel] += offset;
                scales[picture * channels + channel] = weight[channel] / sqrt((variance < 0 ? 0 : variance) + eps);
            }
        }

        // 4. Normalise.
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
