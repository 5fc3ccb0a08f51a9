// Macros for the few things that C++ has no portable spelling for.
#pragma once

#if defined(_MSC_VER) && !defined(__clang__)
#define WOQ_INLINE __forceinline
#define WOQ_LAMBDA_INLINE [[msvc::forceinline]]
#define WOQ_UNROLL
#define WOQ_NO_UNROLL
#define WOQ_MEMORY_BARRIER(pointer) ((void)(pointer))
#define WOQ_PREFETCH(address) ((void)(address))
#define WOQ_PREFETCH_L2(address) ((void)(address))
#else
// Debug, sanitizer and ISA-model builds don't force inlining, with which a file would take ten minutes to compile.
#if !defined(__OPTIMIZE__) || defined(__SANITIZE_ADDRESS__) || defined(WOQ_MODEL_ISAS)
#define WOQ_INLINE inline
#define WOQ_LAMBDA_INLINE
#define WOQ_UNROLL
#else
#define WOQ_INLINE inline __attribute__((always_inline))
#define WOQ_LAMBDA_INLINE __attribute__((always_inline))
#define WOQ_UNROLL _Pragma("GCC unroll 32")
#endif
#define WOQ_NO_UNROLL _Pragma("GCC unroll 1")
// GCC's AMX intrinsics don't tell the optimizer which memory they touch.
#define WOQ_MEMORY_BARRIER(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")
#define WOQ_PREFETCH(address) __builtin_prefetch(address)
#define WOQ_PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)
#endif

// Pins a vector accumulator to a register. Without it GCC reassociates a chain of integer additions into a
// tree, keeps every product alive, and spills.
#if defined(__GNUC__) && defined(__AVX2__) && !defined(WOQ_MODEL_ISAS)
#define WOQ_KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define WOQ_KEEP_IN_REGISTER(vector) ((void)(vector))
#endif
