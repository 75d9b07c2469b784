// Stands in for the NVIDIA driver's library: three GPUs, of which another job fills the first.
#include <stdio.h>

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Rates;

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.1"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", handle - 1); return 0; }
int nvmlDeviceGetName(long handle, char *text, unsigned size) { snprintf(text, size, "Card"); return 0; }
int nvmlDeviceGetUtilizationRates(long handle, Rates *rates) { rates->gpu = 25; return 0; }
int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) { *milliwatts = 310500; return 0; }

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    memory->total = 80ULL << 30;
    memory->used = handle == 1 ? 70ULL << 30 : 1 << 20;
    return 0;
}
