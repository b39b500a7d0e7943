#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

#define AIOGPU_OPERATION(name, result) \
    template <class Value> struct name { Value operator()(Value a, Value b) const { return result; } };
AIOGPU_OPERATION(plus, a + b) AIOGPU_OPERATION(less, b < a ? b : a) AIOGPU_OPERATION(greater, a < b ? b : a)
AIOGPU_OPERATION(bit_and, a & b) AIOGPU_OPERATION(bit_or, a | b) AIOGPU_OPERATION(bit_xor, a ^ b)
#undef AIOGPU_OPERATION

template <class Value, class Combine = plus<Value>>
Value inclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
    for (unsigned delta = 1; delta < group.size(); delta *= 2) {
        const Value earlier = group.shfl_up(value, delta);
        if (group.thread_rank() >= delta) value = combine(value, earlier);
    }
    return value;
}

template <class Value, class Combine = plus<Value>>
Value exclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
    const Value earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
    return group.thread_rank() ? earlier : Value();
}

}  // namespace cooperative_groups
