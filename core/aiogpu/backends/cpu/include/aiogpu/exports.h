// How the host reaches the kernels, variables and types of a unit.
#pragma once

#define AIOGPU_EXPORT extern "C" __attribute__((visibility("default")))

#define AIOGPU_EXPORT_KERNEL(symbol, ...) \
    AIOGPU_EXPORT void symbol(const char* aiogpu_arguments) { ::aiogpu::cpu::call(&__VA_ARGS__, aiogpu_arguments); }
#define AIOGPU_EXPORT_VARIABLE(symbol, ...) AIOGPU_EXPORT const volatile void* const symbol = &__VA_ARGS__;
#define AIOGPU_ANSWER(symbol, ...) \
    __attribute__((used, section(#symbol))) constexpr auto symbol = ::aiogpu::cpu::spell((__VA_ARGS__*)nullptr);

namespace aiogpu::cpu {

template <class Parameter> const Parameter& next_argument(const char* arguments, size_t& offset) {
    offset += -offset % alignof(Parameter) + sizeof(Parameter);
    return *reinterpret_cast<const Parameter*>(arguments + offset - sizeof(Parameter));
}

template <class... Parameters> void call(void (*kernel)(Parameters...), const char* arguments) {
    struct Call {
        Call(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
    };
    size_t offset = 0;
    Call{kernel, next_argument<Parameters>(arguments, offset)...};  // Only braces evaluate from left to right.
}

// dialect.py puts this first in every kernel, with the arguments of its `__launch_bounds__`.
inline bool report_bound(unsigned threads = 1024, unsigned = 0, unsigned = 0) {
    if (aiogpu_bound_query) *aiogpu_bound_query = threads;
    return aiogpu_bound_query;
}

template <size_t Count> struct Words { u64 words[Count]; };

// Led by their count, because an array cannot be empty.
template <template <u64...> class List, u64... Values> constexpr Words<1 + sizeof...(Values)> spell(List<Values...>*) {
    return {{sizeof...(Values), Values...}};
}

}  // namespace aiogpu::cpu
