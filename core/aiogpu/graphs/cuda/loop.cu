// The kernel that drives the conditional nodes of the WHILE engine.
#include "aiogpu_turns.cuh"

using namespace aiogpu::turns;

#ifdef __AIOGPU_CPU__
inline void cudaGraphSetConditional(u64 condition, unsigned value) { *reinterpret_cast<unsigned*>(condition) = value; }
#else
extern "C" __device__ void cudaGraphSetConditional(u64 condition, unsigned value);
#endif

enum Duty { START = 1, PUBLISH = 2, WAIT = 4, LOOK = 8 };

extern "C" __global__ void turn(Words words, State* state, int duties, u64 loop, u64 branch) {
    Turns turns = state->turns;
    if (duties & START) turns.start(words);
    if (duties & PUBLISH) turns.publish(words);
    if (duties & WAIT) {
        cudaGraphSetConditional(loop, !turns.leaving && turns.wait(words) & RUN);
    } else if (duties & LOOK) {
        const int verdict = turns.look(words);
        cudaGraphSetConditional(branch, verdict & RUN);
        cudaGraphSetConditional(loop, !(verdict & GO));
    } else if (duties & START) {
        cudaGraphSetConditional(loop, 1);
    }
    state->turns = turns;
}
