// CUDA's streams, events and graphs.
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "simulator.h"

Counters simulated_gpu_counters;
std::atomic<int> context_holders;

namespace {
constexpr long kQueueDepth = 1024;
constexpr int kMostDevices = 16;
using Clock = std::chrono::steady_clock;

// A replay runs the nodes in the order of their capture, which keeps every dependency between streams.
struct Graph {
  unsigned long long id;
  bool strict, spoiled = false;
  std::vector<std::function<Work()>> nodes;
};
struct Stream {
  std::mutex lock;
  std::condition_variable wake;
  std::deque<Work> queue;
  std::atomic<long> submitted{0}, done{0};
  std::atomic<Graph*> capture{nullptr};
  bool running = false;
  int device = 0;

  void run() {
    pthread_setname_np(pthread_self(), "simulated_gpu");
    for (;;) {
      std::unique_lock<std::mutex> held(lock);
      wake.wait(held, [this] { return !queue.empty(); });
      auto work = std::move(queue.front());
      queue.pop_front();
      held.unlock();
      work();
      work = nullptr;
      done++;
    }
  }
};
struct Event {
  Stream* stream = nullptr;
  long ticket = 0;
  std::shared_ptr<Clock::time_point> when;
  Graph* capture = nullptr;
  bool reached() const { return !stream || stream->done >= ticket; }
};
struct State {
  std::mutex lock;
  std::vector<Stream*> streams;
  Stream defaults[kMostDevices];
  std::atomic<Clock::time_point> traffic[kMostDevices] = {};
  std::atomic<Graph*> capture{nullptr};
  State() {
    for (int device = 0; device < kMostDevices; device++) defaults[device].device = device, streams.push_back(&defaults[device]);
  }
};
State& state() {
  static auto* it = new State;  // never destroyed: streams outlive exit handlers
  return *it;
}
std::atomic<bool> has_kernel_failed;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

Stream* find(void* handle) { return (size_t)handle <= 2 ? &state().defaults[current_device()] : (Stream*)handle; }
std::vector<Stream*> all_streams() { return std::lock_guard<std::mutex>(state().lock), state().streams; }
template <class Condition>
void spin_until(Condition met) {
  static const bool sleeps = getenv("SIMULATED_GPU_BLOCKING_SYNC");
  for (int nap = 20; !met() && !has_kernel_failed; nap = std::min(nap + nap / 4, 20000)) sleeps ? usleep(nap) : sched_yield();
}
// During a capture in the global mode, a query or a wait on any thread fails, and so does the capture.
bool spoils_a_capture() {
  Graph* graph = state().capture;
  return graph && graph->strict && capture_mode == cudaStreamCaptureModeGlobal && (graph->spoiled = true);
}
template <class Wait>
cudaError_t host_waits(Wait wait) {
  if (spoils_a_capture()) return cudaErrorStreamCaptureUnsupported;
  simulated_gpu_counters.host_waits++;
  wait();
  return has_kernel_failed ? cudaErrorAssert : cudaSuccess;
}
}  // namespace

int stream_device(void* handle) { return find(handle)->device; }
bool stream_is_capturing(void* handle) { return find(handle)->capture; }
bool stream_is_idle(void* handle) { return !stream_is_capturing(handle) && find(handle)->done == find(handle)->submitted; }
void stream_launch(void* handle, std::function<Work()> make) {
  Stream* stream = find(handle);
  if (Graph* graph = stream->capture) return graph->nodes.push_back(std::move(make));
  spin_until([&] { return stream->submitted - stream->done < kQueueDepth; });
  std::lock_guard<std::mutex> held(stream->lock);
  if (!std::exchange(stream->running, true)) std::thread(&Stream::run, stream).detach();
  stream->queue.push_back(make());
  stream->submitted++;
  stream->wake.notify_one();
}
void stream_enqueue(void* handle, Work work) { stream_launch(handle, [work] { return work; }); }
void stream_run(void* handle, Work work) {
  Work noted = [work, device = stream_device(handle)] { work(), note_memory_traffic(device); };
  stream_is_idle(handle) ? noted() : stream_enqueue(handle, noted);
}
void stream_synchronize(void* handle) {
  Event end{find(handle), find(handle)->submitted};
  spin_until([&] { return end.reached(); });
}
void device_synchronize(int device) {
  for (Stream* stream : all_streams())
    if (stream->device == device) stream_synchronize(stream);
}
void note_memory_traffic(int device) { state().traffic[device] = Clock::now(); }
double seconds_since_memory_traffic(int device) { return std::chrono::duration<double>(Clock::now() - state().traffic[device].load()).count(); }

extern "C" {
#define OK return cudaSuccess
// Streams.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  auto* stream = new Stream;
  stream->device = current_device();
  std::lock_guard<std::mutex> held(state().lock);
  state().streams.push_back(stream);
  *handle = (cudaStream_t)stream;
  OK;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) { return cudaStreamCreateWithPriority(handle, flags, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { OK; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; OK; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0, *greatest = -1; OK; }
// As after a device-side assert: nothing behind the kernel runs, and each query and wait returns the error.
void simulated_gpu_fail_a_kernel() {
  stream_enqueue(nullptr, [] { for (has_kernel_failed = true;;) pause(); });
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return has_kernel_failed ? cudaErrorAssert : stream_is_idle(stream) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_waits([&] { stream_synchronize(stream); }); }
cudaError_t cudaDeviceSynchronize() { return host_waits([] { device_synchronize(current_device()); }); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = *(Event*)handle;
  if (event.capture) {
    if (event.capture == state().capture) find(stream)->capture = event.capture;  // the stream joins the capture
  } else if (!event.reached() && event.stream != find(stream)) {
    stream_enqueue(stream, [event] { for (int nap = 20; !event.reached(); nap = std::min(nap + nap / 4, 20000)) usleep(nap); });
  }
  OK;
}

// Events.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  *handle = (cudaEvent_t) new Event{nullptr, 0, flags & cudaEventDisableTiming ? nullptr : std::make_shared<Clock::time_point>()};
  OK;
}
cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) { delete (Event*)handle; OK; }
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  auto* event = (Event*)handle;
  if ((event->capture = find(stream)->capture)) OK;
  if (event->when) {
    Work stamp = [when = event->when] { *when = Clock::now(); };
    stream_is_idle(stream) ? stamp() : stream_enqueue(stream, stamp);
  }
  event->stream = find(stream), event->ticket = event->stream->submitted;
  OK;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) { return cudaEventRecord(handle, stream); }
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  simulated_gpu_counters.event_queries++;
  while (context_holders) usleep(1000);
  if (spoils_a_capture()) return cudaErrorStreamCaptureUnsupported;
  return ((Event*)handle)->reached() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) { return host_waits([&] { spin_until([&] { return ((Event*)handle)->reached(); }); }); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (!((Event*)start)->reached() || !((Event*)end)->reached()) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(*((Event*)end)->when - *((Event*)start)->when).count();
  OK;
}

// Graphs, one capture at a time. They are never freed, and so neither are their user objects.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { std::swap(*mode, capture_mode); OK; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long captures = 0;
  state().capture = find(stream)->capture = new Graph{++captures, mode == cudaStreamCaptureModeGlobal};
  OK;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* handle) {
  Graph* graph = state().capture.exchange(nullptr);
  for (Stream* stream : all_streams()) stream->capture = nullptr;
  *handle = (cudaGraph_t)graph;
  return !graph ? cudaErrorIllegalState : graph->spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream_is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  OK;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* handle, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  Graph* graph = find(stream)->capture;
  if (id) *id = graph ? graph->id : 0;
  if (handle) *handle = (cudaGraph_t)graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { *count = ((Graph*)graph)->nodes.size(); OK; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) { *ready = (cudaGraphExec_t)graph; OK; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long flags) { return cudaGraphInstantiateWithFlags(ready, graph, flags); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (auto& node : ((Graph*)graph)->nodes) stream_launch(stream, node);
  OK;
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { OK; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { OK; }
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t, unsigned, unsigned) { *object = (cudaUserObject_t)pointer; OK; }
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { OK; }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { OK; }
}
