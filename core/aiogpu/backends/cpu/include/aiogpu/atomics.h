// Atomics. Every scope is the whole machine.
#pragma once

namespace aiogpu::cpu {

// Replaces the value by `change(value)`, and returns the old one. The toolchain knows an atomic by this call.
template <class Value, class Change> __attribute__((noinline, noclone)) Value update(Value* address, Change change) {
    Value old = *address, changed;
    do changed = change(old);
    while (!__atomic_compare_exchange(address, &old, &changed, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}

}  // namespace aiogpu::cpu

#define AIOGPU_SCOPED(name, mark, result, ...)                                           \
    template <class Value> Value name(Value* address, __VA_ARGS__) {                     \
        __asm__ volatile(mark);                                                          \
        return aiogpu::cpu::update(address, [=](Value old) -> Value { return result; }); \
    }
#define AIOGPU_EVERY_SCOPE(name, ...)                                                 \
    AIOGPU_SCOPED(name, "", __VA_ARGS__) AIOGPU_SCOPED(name##_block, "", __VA_ARGS__) \
    AIOGPU_SCOPED(name##_system, AIOGPU_SYSTEM_SCOPE, __VA_ARGS__)
#define AIOGPU_ATOMIC(name, result) AIOGPU_EVERY_SCOPE(name, result, aiogpu::cpu::exactly<Value> value)

AIOGPU_ATOMIC(atomicAdd, old + value)
AIOGPU_ATOMIC(atomicSub, old - value)
AIOGPU_ATOMIC(atomicExch, value)
AIOGPU_ATOMIC(atomicMin, value < old ? value : old)
AIOGPU_ATOMIC(atomicMax, value > old ? value : old)
AIOGPU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
AIOGPU_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
AIOGPU_ATOMIC(atomicAnd, old & value)
AIOGPU_ATOMIC(atomicOr, old | value)
AIOGPU_ATOMIC(atomicXor, old ^ value)
AIOGPU_EVERY_SCOPE(atomicCAS, old == expected ? value : old, aiogpu::cpu::exactly<Value> expected,
                   aiogpu::cpu::exactly<Value> value)

// As on a GPU, each component is atomic by itself.
inline float2 atomicAdd(float2* sum, float2 v) { return {atomicAdd(&sum->x, v.x), atomicAdd(&sum->y, v.y)}; }
inline float4 atomicAdd(float4* sum, float4 v) {
    return {atomicAdd(&sum->x, v.x), atomicAdd(&sum->y, v.y), atomicAdd(&sum->z, v.z), atomicAdd(&sum->w, v.w)};
}

#undef AIOGPU_SCOPED
#undef AIOGPU_EVERY_SCOPE
#undef AIOGPU_ATOMIC
