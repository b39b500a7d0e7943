// A failed assertion faults the device, where the C library's would abort the process. No guard, as in the standard.
#undef assert
#ifdef NDEBUG
#define assert(...) ((void)0)
#else
#define assert(...) ((__VA_ARGS__) ? (void)0 : aiogpu_fail_assertion(#__VA_ARGS__, __FILE__, __LINE__))
#endif
