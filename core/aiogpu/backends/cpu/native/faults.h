// Turns a crash in a kernel into a message that lasts as long as the process.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>

AIOGPU_EXPORT const char* aiogpu_fault;
const char* aiogpu_fault = nullptr;

namespace {

// Where a host thread goes when its kernel faults. Not `thread_local`, whose first use in a handler would allocate.
pthread_key_t escape_key;
struct sigaction earlier_actions[NSIG];

bool faulted() { return __atomic_load_n(&aiogpu_fault, __ATOMIC_ACQUIRE); }

// Only the first fault is kept: later ones are its consequences.
template <class... Values> void record_fault(const char* format, Values... values) {
    static char cause[1024];
    static bool taken;
    if (!__atomic_test_and_set(&taken, __ATOMIC_ACQ_REL)) {
        snprintf(cause, sizeof cause, format, values...);
        __atomic_store_n(&aiogpu_fault, &cause[0], __ATOMIC_RELEASE);
    }
    while (!faulted()) sched_yield();  // The caller's queue must see the fault before it moves on.
}

[[noreturn]] void abandon_kernel() { _longjmp(*static_cast<jmp_buf*>(pthread_getspecific(escape_key)), 1); }

[[noreturn]] void fail(const char* cause) {
    record_fault("%s, in block (%u, %u, %u), thread (%u, %u, %u)", cause, blockIdx.x, blockIdx.y, blockIdx.z,
                 threadIdx.x, threadIdx.y, threadIdx.z);
    abandon_kernel();
}

void on_signal(int number, siginfo_t* info, void*) {
    if (!pthread_getspecific(escape_key)) {  // Not a kernel's doing, so the process gets what it would have got.
        sigaction(number, &earlier_actions[number], nullptr);
        raise(number);
        return;
    }
    if (number == SIGFPE) fail("an integer division by zero");
    if (number == SIGILL || number == SIGTRAP) fail("an illegal instruction");
    char cause[64];
    snprintf(cause, sizeof cause, "an illegal memory access at 0x%zx", size_t(info->si_addr));
    fail(cause);
}

// Runs `work` until it ends or faults.
template <class Work> void guarded(Work work) {
    static thread_local char handler_stack[64 << 10];  // The fault may be that the ordinary stack is full.
    stack_t ours = {handler_stack, 0, sizeof handler_stack}, earlier;
    sigaltstack(&ours, &earlier);
    jmp_buf escape;
    pthread_setspecific(escape_key, &escape);
    if (!_setjmp(escape)) work();
    pthread_setspecific(escape_key, nullptr);
    sigaltstack(&earlier, nullptr);
}

}  // namespace

AIOGPU_EXPORT void aiogpu_catch_faults() {
    pthread_key_create(&escape_key, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    const int numbers[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
    for (int number : numbers) sigaction(number, &action, &earlier_actions[number]);
}

void aiogpu_fail(const char* cause) { fail(cause); }

void aiogpu_fail_assertion(const char* condition, const char* file, int line) {
    char cause[896];
    snprintf(cause, sizeof cause, "assertion `%s` failed at %s:%d", condition, file, line);
    fail(cause);
}
