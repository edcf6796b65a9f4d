/* Stands in for libcudart, libcuda and cuBLAS, with two devices that describe themselves as H100s.
 * Kernels are counted and dropped, so every value reads as zero.
 *
 * A function declares only the leading parameters that it uses, which the C calling convention
 * allows. `run` generates the functions that only have to succeed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include <cuda.h>
#include <driver_types.h>

#define DEVICES 2
#define DEVICE_BYTES (80UL << 30)
#define HANDLE_BYTES 16
#define MAX_SHORT_QUEUE 16 /* launches, which keep a device busy for no time worth counting */
#define MAX_BLOCKS 65536
#define MAX_CLEARED_BYTES (16 << 20)

/* Counts, which counts.py reads. A launch is a kernel, a copy or a memset. */

long null_launches, null_waits, null_event_records, null_bytes_copied;

/* The host's CPU time from a wait that empties the queue until the training's next launch. Between
 * backward and the update, launches are not the training's. */
double null_idle_seconds;
bool null_is_between_phases;
static double idle_since;

static int count(long *counter, long amount) {
    __atomic_add_fetch(counter, amount, __ATOMIC_RELAXED);
    return cudaSuccess;
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static int launch(void) {
    if (idle_since && !null_is_between_phases) {
        null_idle_seconds += cpu_seconds() - idle_since;
        idle_since = 0;
    }
    return count(&null_launches, 1);
}

/* Returns a handle that differs from all others. */
static int create(void **handle) {
    *handle = calloc(1, HANDLE_BYTES);
    return cudaSuccess;
}

#define SETS(function, value) \
    int function(int *out) { *out = (value); return cudaSuccess; }
#define CREATES(function) \
    int function(void **handle) { return create(handle); }
#define LAUNCHES(function) \
    int function(void) { return launch(); }

/* Devices */

static __thread int current_device;

SETS(cudaGetDeviceCount, DEVICES)
SETS(cudaGetDevice, current_device)
SETS(cudaDriverGetVersion, CUDA_VERSION)
SETS(cudaRuntimeGetVersion, CUDA_VERSION)

int cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    default: return 1;
    }
}

int cudaDeviceGetAttribute(int *value, int which) {
    *value = attribute(which);
    return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "Null H100",
        .totalGlobalMem = DEVICE_BYTES,
        .l2CacheSize = 50 << 20,
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {attribute(cudaDevAttrMaxGridDimX), 65535, 65535},
    };
    return cudaSuccess;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties) { /* its name in CUDA 12 */
    return cudaGetDeviceProperties(properties);
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorStreamCaptureUnsupported: return "not permitted while a stream is capturing";
    case cudaErrorCapturedEvent: return "the event was last recorded in a capturing stream";
    default: return "an error of the null GPU";
    }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

/* Memory. It is mapped on the host, where a page costs nothing until it is touched. */

static struct { char *start; size_t size; int device; } blocks[MAX_BLOCKS];
static int block_count;
static size_t used_bytes[DEVICES];
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

int cudaHostAlloc(void **pointer, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *pointer == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cudaMalloc(void **pointer, size_t size) {
    pthread_mutex_lock(&blocks_lock);
    bool fits = block_count < MAX_BLOCKS && used_bytes[current_device] + size <= DEVICE_BYTES;
    int error = fits ? cudaHostAlloc(pointer, size) : cudaErrorMemoryAllocation;
    if (!error) {
        blocks[block_count].start = *pointer;
        blocks[block_count].size = size;
        blocks[block_count++].device = current_device;
        used_bytes[current_device] += size;
    }
    pthread_mutex_unlock(&blocks_lock);
    return error;
}

/* Returns the index of the block that holds the address, or -1. */
static int find_block(const char *address) {
    for (int i = 0; i < block_count; i++)
        if (address >= blocks[i].start && address < blocks[i].start + blocks[i].size) return i;
    return -1;
}

int cudaFree(void *pointer) {
    pthread_mutex_lock(&blocks_lock);
    int i = find_block(pointer);
    if (i >= 0) {
        munmap(pointer, blocks[i].size);
        used_bytes[blocks[i].device] -= blocks[i].size;
        blocks[i] = blocks[--block_count];
    }
    pthread_mutex_unlock(&blocks_lock);
    return cudaSuccess;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = DEVICE_BYTES - used_bytes[current_device];
    *total_bytes = DEVICE_BYTES;
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    pthread_mutex_lock(&blocks_lock);
    int i = find_block(pointer);
    *attributes = (struct cudaPointerAttributes){
        .type = i < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice,
        .device = i < 0 ? 0 : blocks[i].device,
    };
    pthread_mutex_unlock(&blocks_lock);
    return cudaSuccess;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) {
    if (kind == cudaMemcpyDeviceToDevice) count(&null_bytes_copied, size);
    /* A single bool reads as true, so that a library's checks of its input pass. */
    if (kind == cudaMemcpyDeviceToHost && size <= MAX_CLEARED_BYTES) memset(to, size == 1, size);
    return launch();
}

LAUNCHES(cudaMemsetAsync)

/* Streams, graphs and events. As in CUDA, a wait during a capture fails, and so does any use by the
 * host of an event that was recorded in one. */

static void *capturing_stream;
static unsigned long long capture_id;

static bool is_capturing(void *stream) { return stream && stream == capturing_stream; }

CREATES(cudaStreamCreateWithPriority)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaGraphInstantiateWithFlags)
CREATES(cudaEventCreateWithFlags)
LAUNCHES(cudaGraphLaunch)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

int cudaStreamBeginCapture(void *stream) {
    capturing_stream = stream;
    capture_id++;
    return cudaSuccess;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    capturing_stream = NULL;
    return create(graph);
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = is_capturing(stream);
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
    if (id) *id = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(void *stream, int *status, unsigned long long *id) {
    return cudaStreamGetCaptureInfo(stream, status, id);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *node_count) {
    *node_count = 1;
    return cudaSuccess;
}

/* Waits until that many launches have completed. */
static int wait_for(long launches) {
    if (capturing_stream) return cudaErrorStreamCaptureUnsupported;
    if (launches + MAX_SHORT_QUEUE >= null_launches && !idle_since) idle_since = cpu_seconds();
    return count(&null_waits, 1);
}

int cudaDeviceSynchronize(void) { return wait_for(null_launches); }
int cudaStreamSynchronize(void) { return wait_for(null_launches); }

struct event { long launches; bool is_captured; };

int cudaEventRecord(struct event *event, void *stream) {
    *event = (struct event){null_launches, is_capturing(stream)};
    return count(&null_event_records, 1);
}

int cudaEventRecordWithFlags(struct event *event, void *stream) {
    return cudaEventRecord(event, stream);
}

int cudaEventQuery(struct event *event) {
    return event->is_captured ? cudaErrorCapturedEvent : cudaSuccess;
}

int cudaEventSynchronize(struct event *event) {
    return event->is_captured ? cudaErrorCapturedEvent : wait_for(event->launches);
}

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return cudaSuccess;
}

/* Torch's kernels */

LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(__cudaLaunchKernel)
SETS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 4)
SETS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)

void **__cudaRegisterFatBinary(void) {
    static void *handle;
    return &handle;
}

int __cudaGetKernel(void **kernel, void *function) {
    *kernel = function;
    return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

int cudaGetDriverEntryPointByVersion(
    const char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

/* cuBLAS */

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemm_v2)

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

/* The driver API, which Triton uses. cuda.h declares these, so they have all their parameters. */

CUresult cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int *devices) { return cudaGetDeviceCount(devices); }
CUresult cuCtxGetDevice(CUdevice *device) { return cudaGetDevice(device); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return create((void **)module); }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&current_device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = index;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    return cudaDeviceGetAttribute(value, which);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *is_active = 1;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return create((void **)function);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(
    const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return launch();
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    return launch();
}
