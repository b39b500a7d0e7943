// Exact nearest neighbours by squared Euclidean distance, among vectors of 128 bytes.

constexpr int WORDS = 128 / 4;
constexpr int BLOCK = 256;  // threads, each with one vector
constexpr int GROUP = 64;   // queries that share a pass over the vectors

struct alignas(16) Vector {
    unsigned words[WORDS];
};

__device__ unsigned dot(const Vector& a, const Vector& b) {
    unsigned sum = 0;
    for (int w = 0; w < WORDS; w++) sum = __dp4a(a.words[w], b.words[w], sum);
    return sum;
}

// The grid covers the vectors in x, and the groups of queries in y. `best` starts as zeros, and ends as
// ~(distance << 32 | index) for each query: the largest such word is the nearest vector, and of equals the first.
extern "C" __global__ void nearest(const unsigned char* vectors, int vector_count, const unsigned char* queries,
                                   int query_count, unsigned long long* best) {
    __shared__ Vector group[GROUP];
    __shared__ unsigned norms[GROUP], leaders[GROUP];
    const int t = threadIdx.x, first_vector = blockIdx.x * BLOCK, first_query = blockIdx.y * GROUP;
    const int count = min(GROUP, query_count - first_query);

    if (t < count) {
        group[t] = reinterpret_cast<const Vector*>(queries)[first_query + t];
        norms[t] = dot(group[t], group[t]);
        leaders[t] = ~0u;
    }
    __syncthreads();

    if (first_vector + t < vector_count) {
        const Vector vector = reinterpret_cast<const Vector*>(vectors)[first_vector + t];  // once, for every query
        const unsigned norm = dot(vector, vector);
        for (int q = 0; q < count; q++) {
            const unsigned distance = norm + norms[q] - 2 * dot(vector, group[q]);  // under 2^23
            atomicMin(&leaders[q], distance * BLOCK + t);
        }
    }
    __syncthreads();

    if (t < count) {
        const unsigned long long distance = leaders[t] / BLOCK, index = first_vector + leaders[t] % BLOCK;
        atomicMax(&best[first_query + t], ~(distance << 32 | index));
    }
}
