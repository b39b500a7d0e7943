// The BSD names for the integers, which <sys/types.h> and <stdlib.h> declare.
#pragma once

#ifndef AIOGPU_OWN_BSD_INTEGERS
typedef unsigned char u_int8_t, u_char;
typedef unsigned short u_int16_t, u_short;
typedef unsigned u_int32_t, u_int;
typedef unsigned long long u_int64_t;
typedef unsigned long u_long;
#endif
