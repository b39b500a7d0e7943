// Runs the threads of a block on one host thread. They run as a plain loop, each to its end. Only one that has to wait
// becomes a fiber, and the loop goes on in a new one.
#pragma once

#include <stdlib.h>
#include <time.h>

#include "fiber.h"
#include "grid.h"

namespace {

using aiogpu::cpu::Meeting;
using aiogpu::cpu::Tally;
using aiogpu::cpu::u64;
using aiogpu::cpu::volume;

// A thread that is running counts as ended until it waits.
enum class State { Ended, Ready, Asleep, Converging, AtWarpBarrier, AtBlockBarrier, AtGridBarrier };

struct Thread {
    State state;
    unsigned lanes;  // that it waits for
    u64 value;       // what it brings to a barrier, the place where it converges, or the time when it wakes
    Meeting meeting;
    Fiber fiber;
};

// All zeros is a valid state.
class Block {
public:
    Grid* grid;
    Tally tally;  // of the last block barrier

    void run() {
        started = 0, upcoming = {};
        while (started < size()) Fiber::start([] { current().run_unstarted(); });
        while (waiting) {
            if (faulted()) abandon_kernel();
            const bool met = release_warps(), asleep = release_sleepers(!met);
            if (!met && !asleep) release_block();
            for (Thread* thread = threads; thread < threads + size(); ++thread)
                if (thread->state == State::Ready) thread->fiber.resume();
        }
    }

    // Pauses the running thread until its wait is over.
    Thread& wait(State state, u64 value, unsigned lanes = 0) {
        if (!threads && !(threads = static_cast<Thread*>(calloc(size() + warpSize, sizeof(Thread)))))
            fail("no memory for a waiting thread");
        const uint3 index = threadIdx;
        Thread& thread = threads[aiogpu::cpu::rank_of(index, blockDim)];
        thread.state = state, thread.value = value, thread.lanes = lanes, ++waiting;
        thread.fiber.pause();
        thread.state = State::Ended, threadIdx = index, --waiting;
        return thread;
    }

    void reset() {
        for (unsigned rank = 0; threads && rank < size(); ++rank) threads[rank].fiber.release();
        free(threads);
        *this = {};
    }

    static Block& current() {
        static thread_local Block block;
        return block;
    }

private:
    Thread* threads;  // padded to whole warps
    unsigned started, waiting;
    uint3 upcoming;

    unsigned size() const { return volume(grid->block_extent); }

    void run_unstarted() {
        const dim3 extent = grid->block_extent;
        while (started < volume(extent)) {
            threadIdx = upcoming, ++started;
            if (++upcoming.x == extent.x) upcoming.x = 0, ++upcoming.y;
            if (upcoming.y == extent.y) upcoming.y = 0, ++upcoming.z;
            grid->entry(grid->arguments);
        }
    }

    bool release_warps() {
        bool released = false;
        for (unsigned rank = 0; rank < size(); ++rank) {
            const Thread& thread = threads[rank];
            if (thread.state == State::AtWarpBarrier || thread.state == State::Converging)
                released |= release_meeting(threads + rank / warpSize * warpSize, thread);
        }
        return released;
    }

    // Releases `leader` and the lanes that wait with it, unless one is still to come.
    static bool release_meeting(Thread* warp, const Thread& leader) {
        Meeting meeting = {};
        for (int lane = 0; lane < warpSize; ++lane) {
            const Thread& other = warp[lane];
            const bool alike = other.state == leader.state && other.lanes == leader.lanes;
            const bool invited = leader.state == State::Converging ? alike && other.value == leader.value
                                                                   : leader.lanes >> lane & 1;
            if (!invited || other.state == State::Ended) continue;
            if (!alike) return false;
            meeting.lanes |= 1u << lane, meeting.values[lane] = other.value;
        }
        for (int lane = 0; lane < warpSize; ++lane)
            if (meeting.lanes >> lane & 1) warp[lane].meeting = meeting, warp[lane].state = State::Ready;
        return meeting.lanes;
    }

    // Whether there are any.
    bool release_sleepers(bool idle) {
        u64 earliest = ~0ull;
        for (unsigned rank = 0; rank < size(); ++rank)
            if (threads[rank].state == State::Asleep) earliest = min(earliest, threads[rank].value);
        if (earliest == ~0ull) return false;
        // However short, a real sleep gives the core to other blocks.
        const timespec delay = {0, max(long(earliest - aiogpu_nanoseconds()), 1l)};
        if (idle) nanosleep(&delay, nullptr);
        const u64 now = aiogpu_nanoseconds();
        for (unsigned rank = 0; rank < size(); ++rank)
            if (threads[rank].state == State::Asleep && threads[rank].value <= now) threads[rank].state = State::Ready;
        return true;
    }

    void release_block() {
        unsigned at_grid_barrier = 0;
        tally = {};
        for (Thread* thread = threads; thread < threads + size(); ++thread) {
            if (thread->state == State::Ended) continue;
            at_grid_barrier += thread->state == State::AtGridBarrier;
            if (thread->state == State::AtBlockBarrier) ++tally.threads, tally.in_favour += thread->value;
            thread->state = State::Ready;
        }
        if (at_grid_barrier == waiting) grid->barrier.wait(volume(grid->extent));
        else if (tally.threads != waiting) fail("a deadlock: the threads of a block wait at different barriers");
    }
};

}  // namespace
