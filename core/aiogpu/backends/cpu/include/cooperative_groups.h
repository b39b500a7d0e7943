// Cooperative groups: the grid, the block, and any set of lanes in a warp.
#pragma once
#define _COOPERATIVE_GROUPS_H_

namespace cooperative_groups {

// Every group converts to this one without loss of its size, rank or barrier.
class thread_group {
public:
    unsigned long long size() const { return count; }
    unsigned long long num_threads() const { return count; }
    unsigned long long thread_rank() const { return rank; }
    void sync() const { barrier(lanes); }

protected:
    thread_group(unsigned long long count, unsigned long long rank, void (*barrier)(unsigned), unsigned lanes = 0)
        : count(count), rank(rank), barrier(barrier), lanes(lanes) {}

    unsigned long long count, rank;
    void (*barrier)(unsigned lanes);
    unsigned lanes;

    friend class coalesced_group;
};

struct thread_block : thread_group {
    thread_block() : thread_group(size(), thread_rank(), [](unsigned) { sync(); }) {}

    static unsigned size() { return aiogpu::cpu::volume(blockDim); }
    static unsigned num_threads() { return size(); }
    static unsigned thread_rank() { return aiogpu::cpu::rank_of(threadIdx, blockDim); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_dim() { return blockDim; }
    static dim3 dim_threads() { return blockDim; }
    static void sync() { __syncthreads(); }
};

struct grid_group : thread_group {
    grid_group()
        : thread_group(num_blocks() * thread_block::size(),
                       block_rank() * thread_block::size() + thread_block::thread_rank(),
                       [](unsigned) { aiogpu_sync_grid(); }) {}

    static bool is_valid() { return aiogpu_is_cooperative(); }
    static unsigned long long num_blocks() { return aiogpu::cpu::volume(gridDim); }
    static unsigned long long block_rank() { return aiogpu::cpu::rank_of(blockIdx, gridDim); }
    static dim3 block_index() { return blockIdx; }
    static dim3 group_dim() { return gridDim; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 dim_threads() { return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z}; }
    static dim3 thread_index() {
        return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
                blockIdx.z * blockDim.z + threadIdx.z};
    }
};

class coalesced_group : public thread_group {
public:
    explicit coalesced_group(unsigned lanes)
        : thread_group(__popc(lanes), __popc(lanes & ~(~0u << aiogpu::cpu::lane())), __syncwarp, lanes) {}

    // The caller's tile of `parent`.
    coalesced_group(const thread_group& parent, unsigned width) : coalesced_group(tile_of(parent, width)) {
        siblings = (parent.count + width - 1) / width, position = parent.rank / width;
    }

    unsigned size() const { return count; }
    unsigned num_threads() const { return count; }
    unsigned thread_rank() const { return rank; }
    unsigned meta_group_size() const { return siblings; }
    unsigned meta_group_rank() const { return position; }

    template <class Value> Value shfl(Value value, unsigned source) const {
        return aiogpu::cpu::shuffle(lanes, value, __ffs(without_first(lanes, source % count)) - 1);
    }
    template <class Value> Value shfl_up(Value value, unsigned delta) const { return from(value, rank - delta); }
    template <class Value> Value shfl_down(Value value, unsigned delta) const { return from(value, rank + delta); }
    template <class Value> Value shfl_xor(Value value, unsigned flip) const { return from(value, rank ^ flip); }

    int any(int vote) const { return __any_sync(lanes, vote); }
    int all(int vote) const { return __all_sync(lanes, vote); }
    unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes, vote)); }
    template <class Value> unsigned match_any(Value value) const { return by_rank(__match_any_sync(lanes, value)); }
    template <class Value> unsigned match_all(Value value, int& unanimous) const {
        return by_rank(__match_all_sync(lanes, value, &unanimous));
    }

    template <class Label> coalesced_group with_label(Label label) const {
        return coalesced_group(__match_any_sync(lanes, label));
    }

private:
    unsigned siblings = 1, position = 0;

    static unsigned without_first(unsigned lanes, unsigned dropped) {
        while (dropped--) lanes &= lanes - 1;
        return lanes;
    }

    static unsigned tile_of(const thread_group& parent, unsigned width) {
        if (width == 0 || width > warpSize || width & (width - 1)) aiogpu_fail("a tile whose size does not divide 32");
        const unsigned rest = without_first(parent.lanes ? parent.lanes : ~0u, parent.rank % warpSize / width * width);
        return rest & ~without_first(rest, width);
    }

    template <class Value> Value from(Value value, unsigned long long source) const {
        return shfl(value, source < count ? source : rank);
    }

    unsigned by_rank(unsigned chosen) const {
        unsigned ranks = 0;
        for (unsigned each = 0, rest = lanes; rest; ++each, rest &= rest - 1)
            ranks |= unsigned(!!(chosen & rest & -rest)) << each;
        return ranks;
    }
};

template <unsigned Size, class Parent = void> struct thread_block_tile : coalesced_group {
    static_assert(Size <= warpSize, "the CPU device does not support tiles of more than 32 threads");

    explicit thread_block_tile(const thread_group& parent) : coalesced_group(parent, Size) {}
    template <class Other> thread_block_tile(const thread_block_tile<Size, Other>& same) : coalesced_group(same) {}

    static constexpr unsigned size() { return Size; }
    static constexpr unsigned num_threads() { return Size; }
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return thread_block_tile<1>(thread_block()); }
[[gnu::always_inline]] inline coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }

template <unsigned Size, class Parent> thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
    return thread_block_tile<Size, Parent>(parent);
}
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) { return {parent, size}; }
template <class Label> coalesced_group labeled_partition(const coalesced_group& parent, Label label) {
    return parent.with_label(label);
}
inline coalesced_group binary_partition(const coalesced_group& parent, bool side) { return parent.with_label(side); }

template <class Group> void sync(const Group& group) { group.sync(); }
template <class Group> auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> auto group_size(const Group& group) { return group.size(); }

}  // namespace cooperative_groups
