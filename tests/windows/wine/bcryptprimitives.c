/* Wine 8 lacks bcryptprimitives.dll, from which wheels built with Rust get random numbers. */
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL ProcessPrng(PBYTE out, SIZE_T size) { return RtlGenRandom(out, size); }
