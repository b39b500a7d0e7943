// Two passes over an RGB picture, with one thread a pixel. Their taps lie `step` pixels apart.
// All arithmetic is in integers, so every device must give exactly what NumPy does.

__device__ int tap(const unsigned char* picture, int width, int height, int x, int y, int channel) {
    size_t pixel = size_t(min(max(y, 0), height - 1)) * width + min(max(x, 0), width - 1);
    return picture[3 * pixel + channel];
}

// A 3 x 3 binomial blur.
__global__ void blur(const unsigned char* picture, unsigned char* blurred, int width, int height, int step) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    for (int channel = 0; channel < 3; channel++) {
        int sum = 0;
        for (int dy = -1; dy <= 1; dy++)
            for (int dx = -1; dx <= 1; dx++) {
                int value = tap(picture, width, height, x + dx * step, y + dy * step, channel);
                sum += (2 - abs(dx)) * (2 - abs(dy)) * value;
            }
        blurred[3 * (size_t(y) * width + x) + channel] = sum / 16;
    }
}

// Dims the picture, and lights up the Sobel edges of each channel.
__global__ void glow(const unsigned char* picture, unsigned char* lit, int width, int height, int step) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    for (int channel = 0; channel < 3; channel++) {
        int across = 0, down = 0;
        for (int dy = -1; dy <= 1; dy++)
            for (int dx = -1; dx <= 1; dx++) {
                int value = tap(picture, width, height, x + dx * step, y + dy * step, channel);
                across += dx * (2 - abs(dy)) * value;
                down += dy * (2 - abs(dx)) * value;
            }
        size_t here = 3 * (size_t(y) * width + x) + channel;
        lit[here] = min(picture[here] / 5 + abs(across) + abs(down), 255);
    }
}
