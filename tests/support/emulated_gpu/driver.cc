// Stands in for libcuda and libcudart. Device memory is the host's, and a module is the path of a
// library that was compiled with device.h.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>

namespace {
constexpr int kNotFound = 500, kNotSupported = 801;
struct LaunchConfig { unsigned grid[3], block[3]; };
bool is_recording = false;

int attribute(int* value, int which) {
  int version = atoi(getenv("EMULATED_SM"));
  switch (which) {
    case 1: *value = 1024; break;   // threads in a block
    case 8: *value = 49152; break;  // bytes of shared memory
    case 10: *value = 32; break;    // threads in a warp
    case 75: *value = version / 10; break;
    case 76: *value = version % 10; break;
    default: *value = 0;
  }
  return 0;
}
}  // namespace

extern "C" {
int cuDeviceGetAttribute(int* value, int which) { return attribute(value, which); }
int cudaDeviceGetAttribute(int* value, int which) { return attribute(value, which); }
int cuDeviceGetName(char* name, int size) { return strncpy(name, "an emulated GPU", size), 0; }
int cuDeviceGet(int* device) { return *device = 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
const char* cudaGetErrorString() { return "an error of the emulated GPU"; }
const char* cudaGetErrorName() { return cudaGetErrorString(); }
int cuGetErrorString(int, const char** text) { return *text = cudaGetErrorString(), 0; }
int cuGetErrorName(int, const char** text) { return *text = cudaGetErrorString(), 0; }

int cudaMalloc(void** address, size_t size) {
  *address = aligned_alloc(256, size / 256 * 256 + 256);
  return memset(*address, 0xFF, size), 0;  // as floats these are NaN, so a stray read shows
}
int cudaMallocHost(void** address, size_t size) { return cudaMalloc(address, size); }
int cudaFreeHost(void* address) { return free(address), 0; }
int cudaFree(void* address) { return free(address), 0; }
int cudaMemcpy(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size); }

int cuModuleLoadData(void** module, const char* path) {
  return (*module = dlopen(path, RTLD_NOW)) ? 0 : kNotFound;
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, ("launch_" + std::string(name)).c_str())) ? 0 : kNotFound;
}
int cuLaunchKernelEx(const LaunchConfig* config,
                     void (*launch)(const unsigned*, const unsigned*, void**), void** arguments) {
  if (!is_recording) launch(config->grid, config->block, arguments);
  return 0;
}
// A first run launches its kernels and then records a CUDA graph, which cannot be replayed here.
int cudaStreamBeginCapture() { return is_recording = true, 0; }
int cudaStreamEndCapture() { return is_recording = false, 0; }

#define RETURNS(status, name) int name() { return status; }
RETURNS(0, cuInit) RETURNS(0, cuFuncSetAttribute) RETURNS(0, cuModuleUnload)
RETURNS(0, cudaSetDevice) RETURNS(0, cudaGetLastError) RETURNS(0, cudaPeekAtLastError)
RETURNS(0, cudaStreamSynchronize) RETURNS(0, cudaDeviceSynchronize) RETURNS(0, cudaMemGetInfo)
RETURNS(0, cudaStreamCreate) RETURNS(0, cudaStreamDestroy)
RETURNS(0, cudaGraphInstantiate) RETURNS(0, cudaGraphDestroy) RETURNS(0, cudaGraphExecDestroy)
// TVM links these, and no first run calls them.
#define ABSENT(name) RETURNS(kNotSupported, name)
ABSENT(cuTensorMapEncodeTiled) ABSENT(cudaEventCreate) ABSENT(cudaEventDestroy)
ABSENT(cudaEventElapsedTime) ABSENT(cudaEventRecord) ABSENT(cudaEventSynchronize)
ABSENT(cudaGetDeviceProperties) ABSENT(cudaGraphLaunch) ABSENT(cudaMemcpyPeerAsync)
ABSENT(cudaStreamCreateWithFlags) ABSENT(cudaStreamWaitEvent)
}
