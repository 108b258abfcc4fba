// What the parts of the simulator share. A stream is an ordered queue of work, run by a thread of its own.
#pragma once
#include <atomic>
#include <functional>
#include <utility>

using Work = std::function<void()>;

int device_count();
int& current_device();
int stream_device(void* stream);
size_t memory_in_use(int device);  // by this process
size_t memory_of_others();         // by a pretended other process, on each device

bool stream_is_capturing(void* stream);
bool stream_is_idle(void* stream);                              // never while it captures
void stream_launch(void* stream, std::function<Work()> make);   // `make` runs now, or at each replay of a graph
void stream_enqueue(void* stream, Work work);                   // blocks, spinning, while the queue is full
void stream_run(void* stream, Work work);                       // a kernel or copy: at once if the stream is idle
void stream_synchronize(void* stream);                          // spins, as CUDA does by default
void device_synchronize(int device);
void note_memory_traffic(int device);
double seconds_since_memory_traffic(int device);

// Read by tests, through simulator.py.
struct Counters {
  std::atomic<long> collectives, collective_bytes, host_waits, event_queries;
};
extern "C" Counters simulated_gpu_counters;
extern std::atomic<int> context_holders;  // threads in a call that keeps the driver's lock while it waits
