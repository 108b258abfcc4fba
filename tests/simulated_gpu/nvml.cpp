// The NVML calls that torch and nvidia-ml-py make. A process sees its own use of a device, and nobody else's.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "simulator.h"

namespace {
constexpr int kInvalidArgument = 2, kNotSupported = 3, kTooSmall = 7;
constexpr double kSamplePeriod = 1;
struct Utilization { unsigned gpu, memory; };
struct Process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };
struct OldProcess { unsigned pid; unsigned long long memory; };
int index_of(void* handle) { return (long)handle - 1; }
int number(const char* variable, int otherwise) { return getenv(variable) ? atoi(getenv(variable)) : otherwise; }
}  // namespace

extern "C" {
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int) { return "simulated NVML error"; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { snprintf(text, size, "simulated"); return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { *version = 99000; return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = number("SIMULATED_GPUS", 8); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) { *handle = (void*)(index + 1l); return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** handle) {
  if (strlen(uuid) != 40 || strncmp(uuid, "GPU-", 4)) return kInvalidArgument;
  *handle = (void*)strtol(uuid + 38, nullptr, 16);
  return 0;
}
int nvmlDeviceGetUUID(void* handle, char* text, unsigned size) { snprintf(text, size, "GPU-00000000-0000-0000-0000-%012x", index_of(handle) + 1); return 0; }
int nvmlDeviceGetName(void*, char* text, unsigned size) { snprintf(text, size, "Simulated GPU"); return 0; }

// As on a GPU, a kernel that hangs keeps `gpu` at 100% and `memory` at 0. Another program on the device shows in both.
int nvmlDeviceGetUtilizationRates(void* handle, Utilization* rates) {
  if (getenv("SIMULATED_MIG")) return kNotSupported;
  bool traffic = getenv("SIMULATED_GPU_IS_SHARED") || seconds_since_memory_traffic(index_of(handle)) < kSamplePeriod;
  *rates = {100, traffic ? 30u : 0u};
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(void* handle, unsigned* count, Process* processes) {
  unsigned room = std::exchange(*count, getenv("SIMULATED_GPU_IS_SHARED") || memory_of_others() ? 2 : 1);
  if (room < *count) return kTooSmall;
  processes[0] = {(unsigned)getpid(), memory_in_use(index_of(handle))};
  if (*count > 1) processes[1] = {1, memory_of_others()};
  return 0;
}

// torch's allocator lists the processes on a full device, and first checks that NVML has all the calls that it knows.
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** handle) { *handle = (void*)strtol(strchr(id, ':') + 1, nullptr, 16); return 0; }
int nvmlDeviceGetComputeRunningProcesses(void* handle, unsigned* count, OldProcess* processes) {
  Process found[2];
  int result = nvmlDeviceGetComputeRunningProcesses_v3(handle, count, found);
  for (unsigned each = 0; !result && each < *count; each++) processes[each] = {found[each].pid, found[each].memory};
  return result;
}
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return nvmlSystemGetCudaDriverVersion(version); }
}
