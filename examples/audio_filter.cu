// A block of sound is `frames` rows of `channels` samples.

// One second-order section, with a thread for each channel. `state` holds two values a channel.
__global__ void biquad(const double* x, double* y, double* state, const double* c, int frames, int channels) {
    int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    double first = state[2 * channel], second = state[2 * channel + 1];
    for (int i = channel; i < frames * channels; i += channels) {
        double in = x[i], out = c[0] * in + first;
        first = c[1] * in - c[3] * out + second;
        second = c[2] * in - c[4] * out;
        y[i] = out;
    }
    state[2 * channel] = first;
    state[2 * channel + 1] = second;
}
