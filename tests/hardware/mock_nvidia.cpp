// A stand-in for libcuda and NVML with two cards. Card 1 is unknown to NVML, as a MIG slice is.
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

static std::vector<int> visible;
static const size_t GIB = size_t{1} << 30;

extern "C" {
int cuInit(unsigned) {
  const char *fault = getenv("MOCK_FAULT"), *chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (fault && !strcmp(fault, "crash")) _Exit(1);
  if (fault) return atoi(fault);
  for (const char* digit = chosen ? chosen : "0,1"; *digit; ++digit)
    if (*digit != ',') visible.push_back(*digit - '0');
  return visible.empty() ? 100 : 0;
}
int cuDriverGetVersion(int* version) { return *version = 12080, 0; }
int cuDeviceGetCount(int* count) { return *count = visible.size(), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = visible[ordinal], 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Card %d", device), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = (device ? 80 : 24) * GIB, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? 8 + device : attribute == 76 && !device ? 9 : 0, 0;
}
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, 0xa0 + device, 16), 0; }
int cuDevicePrimaryCtxRetain(void**, int) { return getenv("MOCK_FULL") ? 2 : 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxSetCurrent(void*) { return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = 70 * GIB, *total = 80 * GIB, 0; }

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void**) {
  return strcmp(uuid, "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0") ? 6 : 0;
}
int nvmlDeviceGetMemoryInfo(void*, unsigned long long* memory) {
  return memory[0] = 24 * GIB, memory[1] = 20 * GIB, memory[2] = 4 * GIB, 0;
}
}
