// From an RGB frame to trails behind whatever moves, with one thread a pixel.
// All arithmetic is in integers, so every device must give exactly what NumPy does.

using byte = unsigned char;

__device__ int pixel() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The neighbour of pixel `i`, or the nearest one within the frame.
__device__ int tap(const byte* plane, int i, int dx, int dy, int width, int height) {
    return plane[min(max(i / width + dy, 0), height - 1) * width + min(max(i % width + dx, 0), width - 1)];
}

__global__ void to_grey(const byte* frame, byte* grey, int width, int height) {
    if (int i = pixel(); i < width * height)
        grey[i] = (77 * frame[3 * i] + 150 * frame[3 * i + 1] + 29 * frame[3 * i + 2]) / 256;
}

__global__ void blur(const byte* grey, byte* smooth, int width, int height) {
    int i = pixel(), sum = 0;
    if (i >= width * height) return;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++) sum += (2 - abs(dx)) * (2 - abs(dy)) * tap(grey, i, dx, dy, width, height);
    smooth[i] = sum / 16;
}

__global__ void find_edges(const byte* smooth, byte* edges, int width, int height) {
    int i = pixel();
    if (i >= width * height) return;
    int across = tap(smooth, i, 1, 0, width, height) - tap(smooth, i, -1, 0, width, height);
    int down = tap(smooth, i, 0, 1, width, height) - tap(smooth, i, 0, -1, width, height);
    edges[i] = min(2 * (abs(across) + abs(down)), 255);
}

// `last` and `heat` carry over from frame to frame. Nothing has moved in frame 0.
__global__ void track(const byte* smooth, byte* last, byte* heat, int number, int width, int height) {
    int i = pixel();
    if (i >= width * height) return;
    heat[i] = number && abs(smooth[i] - last[i]) > 24 ? 255 : heat[i] * 15 / 16;
    last[i] = smooth[i];
}

__global__ void compose(const byte* edges, const byte* heat, const byte* palette, byte* picture, int width, int height) {
    if (int i = pixel(); i < width * height)
        for (int channel = 0; channel < 3; channel++)
            picture[3 * i + channel] = min(palette[3 * heat[i] + channel] + edges[i], 255);
}
