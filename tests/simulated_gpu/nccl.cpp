// The NCCL calls that torch makes. Ranks trade files in shared memory, on their streams.
// As with NCCL, a call returns at once, and a collective that a peer skips, or enters with another size, never ends.
#include <nccl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "simulator.h"

using std::string;
using std::to_string;

namespace {
// Read once per process, as NCCL reads its settings. docs/internals/testing.md lists them.
string variable(const string& name) { return getenv(name.c_str()) ? getenv(name.c_str()) : ""; }
struct Settings {
  string fault = variable("SIMULATED_LINK_FAULT"), start_error = variable("SIMULATED_START_ERROR");
  size_t least_bytes = atol(variable("SIMULATED_LINK_LEAST_BYTES").c_str()), buffer = atol(variable("SIMULATED_ROOT_BUFFER").c_str());
  double start_seconds = atof(variable("SIMULATED_START_SECONDS").c_str());
  bool connects_late = getenv("SIMULATED_RUNTIME_CONNECT"), sees_deaths = getenv("SIMULATED_NETWORK");
  Settings() {
    string cure = variable("SIMULATED_LINK_NEEDS"), name = cure.substr(0, cure.find('='));
    if (!cure.empty() && fault.empty()) fault = "hang";
    if (!cure.empty() && variable(name) == (name == cure ? "1" : cure.substr(name.size() + 1))) fault = "", start_seconds = 0;
    if (variable("NCCL_SOCKET_IFNAME").rfind("absent", 0) == 0) start_error = "Bootstrap : no socket interface found";
  }
};
const Settings& settings() {
  static auto* it = new Settings;
  return *it;
}
std::atomic<bool> link_is_down{false};
std::atomic<ncclResult_t> link_error{ncclSuccess};
}  // namespace

struct ncclComm {
  string folder;
  int rank, size;
  long collectives = 0, splits = 0;
  std::atomic<long> launched{0}, finished{0};  // collectives run in the order of their launch, whatever their streams
  std::map<int, long> sent, received;
  std::set<string> connected;
  std::vector<string> pids;
  string spent;
  std::atomic<bool> aborted{false};

  template <class Condition>
  bool wait_until(Condition met) {
    for (int nap = 20; !aborted && !met(); nap = std::min(nap + nap / 4, 20000)) usleep(nap);
    return !aborted;
  }
  bool exists(const string& name) { return access((folder + name).c_str(), F_OK) == 0; }
  void post(const string& name, const string& bytes) {
    std::ofstream(folder + name + "~", std::ios::binary) << bytes;
    rename((folder + name + "~").c_str(), (folder + name).c_str());
  }
  std::optional<string> collect(const string& name) {
    if (!wait_until([&] { return exists(name); })) return {};
    std::ostringstream bytes;
    bytes << std::ifstream(folder + name, std::ios::binary).rdbuf();
    return bytes.str();
  }
  // Every rank's bytes, once all have come with the same topic; nothing if aborted first.
  std::vector<string> meet(const string& topic, const string& bytes = "") {
    post("/" + topic + "." + to_string(rank), bytes);
    std::vector<string> all;
    for (int peer = 0; peer < size; peer++)
      if (auto theirs = collect("/" + topic + "." + to_string(peer))) all.push_back(*theirs); else return {};
    return all;
  }
  std::vector<string> exchange(const string& signature, const string& bytes, bool waits) {
    string topic = to_string(collectives++) + "." + signature, own = "/" + topic + "." + to_string(rank);
    if (!waits) return post(own, bytes), std::vector<string>(size, bytes);
    auto all = meet(topic, bytes);
    if (!all.empty() && !spent.empty()) unlink((folder + spent).c_str());  // all have entered this one, so all have read the last
    spent = own;
    return all;
  }
  bool has_lost_a_peer() {
    return launched > finished && std::any_of(pids.begin(), pids.end(), [](auto& pid) { return kill(stoi(pid), 0) != 0; });
  }
};

namespace {
struct Deferred { int phase; cudaStream_t stream; std::function<Work()> make; };
thread_local int group_depth = 0;
thread_local std::vector<Deferred> group;

ncclResult_t submit(int phase, cudaStream_t stream, std::function<Work()> make) {
  ncclGroupStart();
  group.push_back({phase, stream, std::move(make)});
  return ncclGroupEnd();
}
size_t width(ncclDataType_t type) {
  constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}
struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) { uint32_t all; memcpy(&all, &value, 4); bits = (all + 0x7fff + (all >> 16 & 1)) >> 16; }
  operator float() const { uint32_t all = bits << 16; float value; memcpy(&value, &all, 4); return value; }
};
template <class T, class Wide = T>
void reduce_as(void* to, const std::vector<string>& all, size_t first, size_t count, ncclRedOp_t op) {
  for (size_t i = 0; i < count; i++) {
    Wide total = ((const T*)all[0].data())[first + i];
    for (size_t peer = 1; peer < all.size(); peer++) {
      Wide value = ((const T*)all[peer].data())[first + i];
      total = op == ncclProd ? total * value : op == ncclMax ? std::max(total, value) : op == ncclMin ? std::min(total, value) : total + value;
    }
    ((T*)to)[i] = T(op == ncclAvg ? total / (Wide)all.size() : total);
  }
}
void reduce(void* to, const std::vector<string>& all, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  constexpr decltype(&reduce_as<float>) by_type[] = {
      reduce_as<int8_t>, reduce_as<uint8_t>, reduce_as<int32_t>, reduce_as<uint32_t>, reduce_as<int64_t>,
      reduce_as<uint64_t>, reduce_as<_Float16, float>, reduce_as<float>, reduce_as<double>, reduce_as<BFloat16, float>};
  by_type[type](to, all, first, count, op);
}
// `sends` is false for the ranks that only receive, and `is_source` true for a root that only sends.
ncclResult_t collective(const char* op, const void* from, size_t bytes, bool sends, ncclComm_t comm, cudaStream_t stream,
                        std::function<void(const std::vector<string>&)> finish, bool is_source = false) {
  if (settings().connects_late && comm->connected.insert(op).second) comm->meet(string("connect.") + op);  // blocks the host
  string fault = bytes >= settings().least_bytes ? settings().fault : "";
  return submit(0, stream, [=]() -> Work {
    simulated_gpu_counters.collectives++, simulated_gpu_counters.collective_bytes += bytes;
    return [=, turn = comm->launched++] {
      if (!comm->wait_until([&] { return fault != "hang" && !link_is_down && comm->finished == turn; })) return;
      auto all = comm->exchange(op + to_string(bytes), sends ? string((const char*)from, bytes) : "", !is_source || bytes > settings().buffer);
      if (all.empty() || !comm->wait_until([&] { return fault != "oneway" || comm->rank == 0; })) return;  // nobody hears rank 0
      if (fault == "corrupt" && comm->rank != 0)
        for (auto& each : all) std::fill(each.begin() + each.size() / 2, each.end(), 0);
      finish(all);
      comm->finished++;
    };
  });
}
ncclResult_t join(ncclComm_t* comm, const string& folder, int size, int rank) {
  if (!settings().start_error.empty()) return ncclSystemError;
  static bool loaded = false;  // NCCL loads its kernels once
  if (!std::exchange(loaded, true)) std::this_thread::sleep_for(std::chrono::duration<double>(settings().start_seconds));
  mkdir(folder.c_str(), 0700);
  *comm = new ncclComm{folder, rank, size};
  (*comm)->pids = (*comm)->meet("join", to_string(getpid()));  // blocks the host until every rank has come
  return ncclSuccess;
}
}  // namespace

extern "C" {
#define OK return ncclSuccess
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  snprintf(id->internal, sizeof id->internal, "%s/XXXXXX", getenv("SIMULATED_GPU_FOLDER"));
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) { return join(comm, id.internal, size, rank); }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) { return join(comm, id.internal, size, rank); }
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  string topic = "split" + to_string(parent->splits++), folder = parent->folder + "/" + topic + ".color" + to_string(color);
  int size = 0, rank = 0, peer = 0;
  for (auto& line : parent->meet(topic, to_string(color) + " " + to_string(key))) {
    int their_color, their_key;
    std::istringstream(line) >> their_color >> their_key;
    if (their_color == color) size++, rank += std::pair(their_key, peer) < std::pair(key, parent->rank);
    peer++;
  }
  *comm = nullptr;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : join(comm, folder, size, rank);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) { if (comm) comm->aborted = true; OK; }
ncclResult_t ncclCommFinalize(ncclComm_t) { OK; }
ncclResult_t ncclCommDestroy(ncclComm_t) { OK; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = settings().sees_deaths && comm->has_lost_a_peer() ? ncclRemoteError : link_error.load();
  OK;
}
const char* ncclGetLastError(ncclComm_t) { return settings().start_error.c_str(); }
void simulated_gpu_break_link(int with_error) { link_is_down = true, link_error = with_error ? ncclRemoteError : ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { *size = comm->size; OK; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { *rank = comm->rank; OK; }
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) { *handle = buffer; OK; }
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { OK; }
ncclResult_t ncclGroupStart() { group_depth++; OK; }
ncclResult_t ncclGroupEnd() {
  if (--group_depth) OK;
  std::stable_sort(group.begin(), group.end(), [](auto& a, auto& b) { return a.phase < b.phase; });
  for (auto& each : std::exchange(group, {})) stream_launch(each.stream, each.make);
  OK;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("all_reduce", from, count * width(type), true, comm, stream, [=](auto& all) { reduce(to, all, 0, count, type, op); });
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce", from, count * width(type), true, comm, stream, [=](auto& all) { if (comm->rank == root) reduce(to, all, 0, count, type, op); });
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce_scatter", from, count * width(type) * comm->size, true, comm, stream, [=](auto& all) { reduce(to, all, comm->rank * count, count, type, op); });
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("broadcast", from, count * width(type), comm->rank == root, comm, stream, [=](auto& all) { all[root].copy((char*)to, string::npos); }, comm->rank == root);
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) { return ncclBroadcast(buffer, buffer, count, type, root, comm, stream); }
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective("all_gather", from, bytes, true, comm, stream, [=](auto& all) { for (int peer = 0; peer < comm->size; peer++) all[peer].copy((char*)to + peer * bytes, bytes); });
}
ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective("gather", from, bytes, true, comm, stream, [=](auto& all) { for (int peer = 0; comm->rank == root && peer < comm->size; peer++) all[peer].copy((char*)to + peer * bytes, bytes); });
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return collective("all_to_all", from, bytes * comm->size, true, comm, stream, [=](auto& all) { for (int peer = 0; peer < comm->size; peer++) all[peer].copy((char*)to + peer * bytes, bytes, comm->rank * bytes); });
}
// Within a group all sends are posted, then all receives done, and then each send waits to have been taken.
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  auto latest = [=] { return "/send" + to_string(comm->sent[peer]) + "." + to_string(comm->rank) + "." + to_string(peer); };
  size_t bytes = count * width(type);
  auto name = std::make_shared<string>();
  submit(0, stream, [=]() -> Work {
    simulated_gpu_counters.collectives++, comm->sent[peer]++;
    return [=, name = *name = latest()] { if (comm->wait_until([] { return !link_is_down; })) comm->post(name, string((const char*)from, bytes)); };
  });
  return submit(2, stream, [=]() -> Work { return [=, name = *name] { comm->wait_until([&] { return bytes <= settings().buffer || !comm->exists(name); }); }; });
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return submit(1, stream, [=]() -> Work {
    simulated_gpu_counters.collectives++;
    return [=, name = "/send" + to_string(++comm->received[peer]) + "." + to_string(peer) + "." + to_string(comm->rank)] {
      if (auto bytes = comm->collect(name)) bytes->copy((char*)to, count * width(type)), unlink((comm->folder + name).c_str());
    };
  });
}
}
