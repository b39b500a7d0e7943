// Copies groups of `group` rows. Each side has the row of its first group, the rows between groups, and its length.
// A row that lies outside either side is skipped.
using Index = long long;

extern "C" __global__ void move_rows(void* target, const void* source, Index row_bytes, Index rows, Index group,
                                     Index target_first, Index target_step, Index target_rows,
                                     Index source_first, Index source_step, Index source_rows) {
    const Index unit = row_bytes % 4 ? 1 : 4, units = row_bytes / unit;
    for (Index n = Index(blockIdx.x) * blockDim.x + threadIdx.x; n < rows * units; n += Index(gridDim.x) * blockDim.x) {
        const Index row = n / units, to = target_first + row / group * target_step + row % group;
        const Index from = source_first + row / group * source_step + row % group;
        if (to < 0 || to >= target_rows || from < 0 || from >= source_rows) continue;
        const Index written = to * units + n % units, read = from * units + n % units;
        if (unit == 4) static_cast<unsigned*>(target)[written] = static_cast<const unsigned*>(source)[read];
        else static_cast<char*>(target)[written] = static_cast<const char*>(source)[read];
    }
}
