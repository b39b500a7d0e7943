// Fibers that take turns on their host thread's own stack. One that pauses saves its frames, and later puts them back
// at the same addresses. A CUDA thread's locals are private, so nothing misses them meanwhile. Unlike a stack for each
// fiber, this needs no assembly, costs a few hundred bytes a fiber, and keeps the guard page.
#pragma once

#include <setjmp.h>
#include <stdlib.h>

#include "faults.h"

namespace {

thread_local jmp_buf scheduler;
thread_local char* stack_base;  // above the frames of every fiber

// All zeros is a valid state.
class Fiber {
public:
    // Calls `schedule`, which alone may call `start` and `resume`. Fibers live well below its frames.
    [[gnu::noinline]] static void host(void (*volatile schedule)()) {
        stack_base = static_cast<char*>(__builtin_frame_address(0)) - scheduler_frames;
        schedule();
    }

    // These two return when the fiber pauses or ends.
    [[gnu::noinline]] static void start(void (*body)()) {
        if (!_setjmp(scheduler)) below(stack_base, body);
    }

    [[gnu::noinline]] void resume() {
        if (!_setjmp(scheduler)) below(stack_base - size, [this] { restore(); });
    }

    [[gnu::noinline]] void pause() {
        if (!_setjmp(registers)) save();
    }

    void release() { free(frames); }

private:
    static constexpr size_t scheduler_frames = 2048;

    template <class Work> [[gnu::noinline, noreturn]] static void below(char* address, Work work) {
        void* volatile gap = __builtin_alloca(static_cast<char*>(__builtin_frame_address(0)) - address);
        finish(work);
    }

    // In a frame of its own, which is saved with the fiber's.
    template <class Work> [[gnu::noinline, noreturn]] static void finish(Work work) {
        work();
        _longjmp(scheduler, 1);
    }

    [[gnu::noinline, noreturn]] void save() {
        size = stack_base - static_cast<char*>(__builtin_frame_address(0));
        if (size > capacity && !(frames = realloc(frames, capacity = size))) fail("no memory for a waiting thread");
        memcpy(frames, stack_base - size, size);
        _longjmp(scheduler, 1);
    }

    [[gnu::noinline, noreturn]] void restore() {
        memcpy(stack_base - size, frames, size);
        _longjmp(registers, 1);
    }

    jmp_buf registers;
    void* frames;
    size_t size, capacity;
};

}  // namespace
